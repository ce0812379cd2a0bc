"""A server that asks for more than a site allows, the audit log, and the paths that stay at a site."""

import shutil
import uuid
from itertools import product

import pytest

from can_flower.config import yaml_text
from can_flower.errors import FederationError, InputError
from can_flower.messages import decode, size_of
from can_flower.messages.reports import Close
from can_flower.methods.table import METHODS
from client_app.guard import masks, peers
from client_app.guard.policy import TEMPLATE, Policy, read_policy
from tests import support
from tests.support import grids
from tests.support.trust import CLOSED_FORM, DEPLOYED, FOUR, Sites

FINETUNE = (*DEPLOYED, "method.name=finetune")
SECURE = "federation.secure_sums=true"
OWN = """\
from pathlib import Path
from client_app.learners.base import Learner
from server_app.methods import Method
Path(__file__).with_suffix(".ran").touch()
class Own(Learner): pass
METHOD = Method(learner=Own)
"""


def test_the_template_explains_every_key_and_has_the_defaults(tmp_path):
    (tmp_path / "policy.yaml").write_text(TEMPLATE)
    assert read_policy(tmp_path / "policy.yaml") == Policy()
    assert yaml_text.parse(TEMPLATE, "the template").keys() == Policy.model_fields.keys()
    assert set(METHODS) - set(Policy().methods) == {"dddr", "fedcil", "glfc"}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("secure_sum: true", "The nearest is 'secure_sums'"),
        ("methods: [closedform]", "The nearest is 'closed-form'"),
        ("methods: [mine.py:METHOD]", "absolute"),
        ("epsilon: -1", "epsilon"),
        ("epsilon:\nminimum_count: 3", "epsilon has no value"),
        ("peers: {south: abc}", "not a fingerprint"),
        ("", "must hold lines"),
    ],
)
def test_a_mistyped_policy_is_named(tmp_path, text, cause):
    (tmp_path / "policy.yaml").write_text(text)
    with pytest.raises(InputError, match=f"policy.yaml.*{cause}"):
        read_policy(tmp_path / "policy.yaml")


@pytest.mark.parametrize(
    ("policy", "overrides"),
    [
        ("methods: [closed-form]", FINETUNE),
        ("individual_models: false", FINETUNE),
        ("minimum_count: 6", CLOSED_FORM),
        ("secure_sums: true", CLOSED_FORM),
        ("epsilon: 8", CLOSED_FORM),
    ],
)
def test_a_refusal_names_its_rule_on_both_sides_before_any_training(config, tmp_path, capsys, policy, overrides):
    sites, rule = Sites(tmp_path, south=policy), f"rule `{policy.partition(':')[0]}`"
    with pytest.raises(InputError, match=f"south: refused by its policy's {rule}"):
        support.train(config, tmp_path / "run", *overrides, grid=sites)

    assert {message.metadata.message_type for message, _ in sites.exchanged} == {"query.describe", Close.kind}
    assert rule in capsys.readouterr().err
    assert [rule in line["refused"] for line in sites.audit("south")] == [True, True]


@pytest.fixture(scope="module")
def finished(config, tmp_path_factory):
    """Sites after a run of closed-form, whose requests a test may send again."""
    sites = Sites(tmp_path_factory.mktemp("closed-form"), north="individual_models: false")
    support.train(config, sites.root / "run", *CLOSED_FORM, grid=sites)
    return sites


@pytest.fixture(scope="module")
def secure(config, tmp_path_factory):
    """The same after a masked round."""
    sites = Sites(tmp_path_factory.mktemp("secure"), FOUR, north="secure_sums: true\nsecond_attempts: false")
    sites.set_policy("south", "individual_models: false")
    support.train(config, sites.root / "run", *FINETUNE, SECURE, "federation.sites=4", grid=sites)
    return sites


def test_one_request_cannot_go_below_the_minimum_count(finished):
    request = finished.sent("north", "query.exchange")[0][0]
    assert finished.again(request).has_content()
    reply = finished.again(request, lambda payload, envelope: payload.values.update(minimum_count=1))
    assert "rule `minimum_count`" in reply.error.reason


def test_a_model_does_not_leave_under_the_name_of_closed_form(finished, secure):
    trained = decode(secure.sent("north", "train")[0][0].content)[0]

    def train(payload, envelope):
        payload.bundles, payload.values = trained.bundles, {}
        envelope.update(exchange="", round=1, digests={})

    for site, kind in product(["north", "south"], ["train", "query.exchange"]):
        reply = finished.again(finished.sent(site, "query.exchange")[0][0], train, kind)
        assert "which the run's method does not declare" in reply.error.reason


def test_a_site_refuses_a_server_whose_method_declares_other_exchanges(finished):
    request = finished.sent("south", "query.exchange")[0][0]
    reply = finished.again(request, lambda payload, envelope: envelope.update(declarations=METHODS["fot"].digest))
    assert "declares other exchanges" in reply.error.reason


@pytest.mark.parametrize(
    ("site", "cause"), [("north", "rule `secure_sums`"), ("south", "rule `individual_models`"), ("west", "unmasked")]
)
def test_a_server_cannot_leave_the_masks_off(secure, site, cause):
    reply = secure.again(secure.sent(site, "train")[0][0], lambda payload, envelope: envelope.update(masks=None))
    assert cause in reply.error.reason


def attempt(without=(), **keys):
    def change(payload, envelope):
        terms = envelope["masks"]
        terms["keys"] = {site: key for site, key in (terms["keys"] | keys).items() if site not in without}
        terms["attempt"] = uuid.uuid4().hex

    return change


def test_a_site_guards_its_masks(secure):
    west, north = (secure.sent(site, "train")[0][0] for site in ("west", "north"))
    stranger = masks.public_key(secure.root / "stranger")

    assert "used before" in secure.again(west).error.reason
    assert "key of east is not signed" in secure.again(west, attempt(east=stranger)).error.reason
    assert secure.again(west, attempt(["east"])).has_content()
    assert "rule `secure_sums`" in secure.again(north, attempt(["east", "south", "west"])).error.reason
    assert "rule `regrouping`" in secure.again(north, attempt(["east"])).error.reason
    assert secure.again(north, attempt()).has_content()


def test_only_listed_peers_share_a_sum(secure):
    listed = {site: peers.own_fingerprint(secure.root / site / "state") for site in grids.SITES}
    secure.set_policy("east", f"peers: {listed}")
    request, stranger = secure.sent("east", "train")[0][0], masks.public_key(secure.root / "stranger")

    assert secure.again(request, attempt()).has_content()
    assert "rule `peers`" in secure.again(request, attempt(stranger=stranger)).error.reason


@pytest.mark.parametrize("field", ["method", "backbone"])
def test_nothing_that_a_message_names_is_imported(finished, tmp_path, field):
    (code := tmp_path / "code.py").write_text(OWN)

    def name_code(payload, envelope):
        envelope["settings"]["model" if field == "backbone" else field]["name"] = f"{code}:METHOD"

    reply = finished.again(finished.sent("north", "query.exchange")[0][0], name_code)
    assert ("backbone is code" if field == "backbone" else "rule `methods`") in reply.error.reason
    assert not code.with_suffix(".ran").exists()


def test_a_listed_method_of_ones_own_runs(config, tmp_path):
    (code := tmp_path / "own.py").write_text(OWN)
    sites = Sites(tmp_path, north=f"methods: ['{code}:METHOD']")
    support.train(config, tmp_path / "run", *DEPLOYED, f"method.name={code}:METHOD", grid=sites)
    assert support.rounds(tmp_path / "run")[0]["sites"] == grids.SITES


def test_the_audit_log_has_a_line_for_each_reply(config, tmp_path):
    sites = Sites(tmp_path)
    support.train(config, tmp_path / "run", *FINETUNE, "data.holdout=0", grid=sites)

    lines = sites.audit("west")
    assert [line["kind"] for line in lines] == ["query.describe", "train", "query.close"]
    request, reply = sites.sent("west", "train")[0]
    assert lines[1]["run"] == decode(request.content)[1]["run"]
    assert (lines[1]["task"], lines[1]["round"], lines[1]["bytes"]) == (1, 1, size_of(reply.content))
    assert (lines[1]["held"]["examples"], lines[1]["held"].keys()) == (32, {"examples", "loss", "model"})


def test_nothing_leaves_that_cannot_be_logged(config, tmp_path):
    sites = Sites(tmp_path)
    (tmp_path / "north/state/audit.jsonl").mkdir(parents=True)
    with pytest.raises(FederationError, match="north: it cannot read or write its files"):
        support.train(config, tmp_path / "run", *FINETUNE, grid=sites)


def unreadable_and_copied(site):
    (site / "data/train/red/Patient Q.png").write_text("no picture")
    shutil.copy(site / "data/train/red/000.png", site / "data/train/blue/Patient R.png")


FAULTS = {
    "files": unreadable_and_copied,
    "no train folder": lambda site: (site / "data/train").rename(site / "data/Patient S"),
    "no folder": lambda site: shutil.rmtree(site / "data"),
    "policy": lambda site: (site / "policy.yaml").write_text("methods: [Patient T"),
    "state": lambda site: (site / "state").touch(),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_no_path_or_file_name_leaves_a_site(config, tmp_path, capsys, fault):
    sites = Sites(tmp_path / "secret place", north=TEMPLATE)
    FAULTS[fault](sites.root / "north")
    try:
        support.train(config, tmp_path / "run", *FINETUNE, grid=sites)
    except (InputError, FederationError) as error:
        assert "north" in str(error)

    replies = [reply.error.reason if reply.has_error() else str(decode(reply.content)) for _, reply in sites.exchanged]
    assert not [word for word in ("secret", "Patient", ".png", ".py", "train/") if word in "".join(replies)]
    assert ("Patient" if fault == "files" else "secret place") in capsys.readouterr().err
