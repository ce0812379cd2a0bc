"""The defence where masks hide each site's reply: its own check of its labels, the total's checks, and groups."""

import shutil

import pytest
import torch
from safetensors.torch import load

from can_flower.errors import FederationError
from can_flower.messages import CENSUS, decode
from client_app import dispatch
from client_app.guard.policy import TEMPLATE
from client_app.handlers import moments
from client_app.simulation.bad_sites import altered_sums
from client_app.site import features
from server_app.runs.directory import RunDirectory
from tests import support
from tests.support import trust

AUTO = ("federation.secure_sums=auto", "federation.defence=auto")
EVEN = (*AUTO, "federation.dirichlet=null", "tasks.classes=[[red,green,blue],[pink,cyan]]", "method.minimum_count=2")
CLOSED_FORM = (*EVEN, "method.name=closed-form", "method.descriptor=features")
FIVE = "federation.sites=5"
GROUPS = ("federation.sites=9", "federation.group_size=3")
SWAPPED = ("bad_sites.kind=swapped", "bad_sites.names=[site-2]", "bad_sites.classes=[red,blue]")
NAMED = {"site-2": "In task 1, its classes 'blue' and 'red' look swapped."}
DEPLOYED = (*trust.CLOSED_FORM, *AUTO, "data.holdout=0", "data.calibration=0")
SIX = ["central", "east", "far", "north", "south", "west"]


def changed(overrides, *changes):
    """Return the overrides, with these in place of any for the same settings."""
    return list({each.partition("=")[0]: each for each in (*overrides, *changes)}.values())


def deployed(root, names, policy=TEMPLATE):
    return trust.Sites(root, names, **dict.fromkeys(names, policy))


def train(config, sites, *overrides, out="run"):
    overrides = changed(DEPLOYED, f"federation.sites={len(sites.nodes)}", *overrides)
    return support.train(config, sites.root / out, *overrides, grid=sites)


def swap_folders(root, site, first, second):
    folder = root / site / "data/train"
    for old, new in ((first, "spare"), (second, first), ("spare", second)):
        shutil.move(folder / old, folder / new)


def counts_of(run):
    return RunDirectory.open(run).bundles()["gaussians"].tensors()["counts"].tolist()


def test_a_deployed_site_with_swapped_folders_is_named_and_left_out(config, tmp_path):
    sites = deployed(tmp_path, SIX[:5])
    swap_folders(tmp_path, "east", "red", "blue")

    results = train(config, sites)

    assert results["privacy"]["secure_sums"] and counts_of(tmp_path / "run") == [4 * 8] * 4
    assert results["suspects"] == {"east": "In task 1, its classes 'blue' and 'red' look swapped."}
    assert results["defended"] == {"east": {"left_out": 1, "reduced": 0}}


def test_the_server_cannot_read_the_sums_that_the_sites_check_by(config, tmp_path):
    sites = deployed(tmp_path, SIX[:3])

    train(config, sites)

    steps = [(*decode(request.content), decode(reply.content)[0]) for request, reply in sites.exchanged]
    names = [envelope["exchange"] for _, envelope, _ in steps]
    assert names.index("unmask") > names.index("moments") > names.index("own_label_check") > names.index("label_sums")
    request, _, reply = steps[names.index("own_label_check")]
    relayed = request.bundles[f"{CENSUS}label_sums"].tensors()["words/sums"]
    assert (relayed.abs() < 2**40).sum() <= 1  # The true sums are all below that, and one masked word in 2²³ is.
    (answer,) = reply.bundles.values()
    assert {name: each.tolist() for name, each in answer.tensors().items()} == {"fault": 0, "pairs": []}


def test_a_class_that_must_wait_is_in_no_check(config, tmp_path, monkeypatch):
    sites = deployed(tmp_path, SIX[:3])
    support.write_folders(tmp_path / "east/data", ["cyan"], train=4, test=0)
    summed = []

    def measure(batches, zeros, proceed=moments.gaussian.measure):
        summed.append(int(proceed(batches, zeros)["counts"].sum()))
        return zeros

    monkeypatch.setattr(moments.gaussian, "measure", measure)
    train(config, sites)

    assert summed == [4 * 8] * 9  # At each site: for the total, for its own check, and for the head.


def test_the_check_and_the_head_share_one_pass_of_the_backbone(config, tmp_path, monkeypatch):
    passed = []

    def outputs(network, images, proceed=features.outputs):
        passed.append(len(images))
        return proceed(network, images)

    monkeypatch.setattr(features, "outputs", outputs)
    train(config, deployed(tmp_path, SIX[:3]))

    assert sum(passed) == 3 * 4 * 8


def test_where_half_of_the_sites_find_fault_none_is_named(config, tmp_path, capsys):
    sites = deployed(tmp_path, SIX)
    for site in SIX:
        support.write_folders(tmp_path / site / "data", ["cyan", "yellow"], train=8, test=0, seed=ord(site[0]))
    for site, pair in zip(SIX, (("red", "blue"), ("green", "pink"), ("cyan", "yellow")), strict=False):
        swap_folders(tmp_path, site, *pair)

    results = train(config, sites)

    said = " ".join(capsys.readouterr().err.split())
    assert "half or more of the sites" in said and "east: its classes 'green' and 'pink' look swapped" in said
    assert not results["suspects"] and counts_of(tmp_path / "run") == [6 * 8] * 6


def test_closed_form_ends_as_if_the_shuffled_site_were_absent(config, tmp_path):
    support.train(config, tmp_path / "absent", *CLOSED_FORM, FIVE, "bad_sites.kind=absent")

    results = support.train(config, tmp_path / "shuffled", *CLOSED_FORM, FIVE, "bad_sites.kind=shuffled")

    assert list(results["suspects"]) == ["site-1"]
    absent, defended = (load(support.weights(tmp_path / name)) for name in ("absent", "shuffled"))
    torch.testing.assert_close(defended, absent, rtol=0, atol=0)


def test_a_swapped_site_is_left_out_without_its_group(config, tmp_path):
    results = support.train(config, tmp_path, *CLOSED_FORM, *GROUPS, *SWAPPED)

    assert results["suspects"] == NAMED and sum(counts_of(tmp_path)[:3]) == 8 * 10


def test_a_swapped_site_is_kept_out_of_the_rounds_and_their_quorum(config, tmp_path):
    results = support.train(config, tmp_path, *EVEN, FIVE, "method.name=finetune", "federation.quorum=1", *SWAPPED)

    assert results["privacy"]["secure_sums"] and results["suspects"] == NAMED
    assert results["defended"] == {"site-2": {"left_out": 2, "reduced": 0}}
    assert ["site-2" in line["sites"] for line in support.rounds(tmp_path)] == [False, False, True, True]


def test_a_private_run_checks_no_labels(config, tmp_path):
    assert not support.train(config, tmp_path, *CLOSED_FORM, FIVE, "privacy.epsilon=8", *SWAPPED)["suspects"]


@pytest.mark.parametrize(
    ("overrides", "fault"),
    [
        (CLOSED_FORM, "sums of features that no images could give"),
        ((*CLOSED_FORM, "privacy.epsilon=8"), "sums of features that no images could give"),
        ((*EVEN, "method.name=finetune"), "BatchNorm variances below zero"),
    ],
)
def test_a_total_that_no_honest_sites_could_give_is_refused(config, tmp_path, overrides, fault):
    with pytest.raises(FederationError, match=f"In task 1, the sites' total has {fault}.*group_size=3"):
        support.train(config, tmp_path, *overrides, FIVE, "bad_sites.kind=scaled")

    assert "gaussians" not in RunDirectory.open(tmp_path).bundles() and not RunDirectory.open(tmp_path).checkpoint.round


def test_without_the_defence_that_total_counts_after_a_warning(config, tmp_path, capsys):
    undefended = changed(CLOSED_FORM, FIVE, "federation.defence=none")

    results = support.train(config, tmp_path, *undefended, "bad_sites.kind=scaled")

    assert results["status"] == "finished" and "the sites' total has sums" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("remedy", "policy", "suspect", "kept"),
    [
        ("federation.secure_sums=false", TEMPLATE, "east", 5),
        ("federation.group_size=3", "regrouping: true", "central + east + far", 3),
    ],
)
def test_the_remedies_of_that_refusal_work(config, tmp_path, monkeypatch, remedy, policy, suspect, kept):
    def scaled_at_east(site, request, proceed=moments.moments):
        sums = proceed(site, request)
        return altered_sums(sums, "scaled", 100) if site.name == "east" else sums

    scaled_at_east.exchange = moments.moments.exchange
    monkeypatch.setitem(dispatch.HANDLERS, "moments", scaled_at_east)
    with pytest.raises(FederationError, match=remedy):
        train(config, deployed(tmp_path, SIX))

    results = train(config, deployed(tmp_path, SIX, policy), remedy, out="again")

    assert list(results["suspects"]) == [suspect] and counts_of(tmp_path / "again") == [kept * 8] * 4


@pytest.mark.parametrize("method", [CLOSED_FORM, (*EVEN, "method.name=finetune")])
def test_a_group_with_a_scaled_site_is_named_as_a_group_and_left_out(config, tmp_path, capsys, method):
    results = support.train(config, tmp_path, *method, *GROUPS, "bad_sites.kind=scaled", "report.html=true")

    ((group, reason),) = results["suspects"].items()
    assert "site-1" in group.split(" + ") and len(group.split(" + ")) == 3 and "this group's sum" in reason
    assert f"{group} looks wrong in task 1: it is this group's sum" in " ".join(capsys.readouterr().err.split())
    assert f"<bdi>{group}</bdi>" in (tmp_path / "report.html").read_text()
    assert results["defended"][group]["left_out"]
    assert not any(site in line["sites"] for line in support.rounds(tmp_path) for site in group.split(" + "))
    assert method != CLOSED_FORM or sum(counts_of(tmp_path)) < 5 * 30 * 0.7


@pytest.mark.parametrize("method", [CLOSED_FORM, (*EVEN, "method.name=finetune")])
def test_among_honest_groups_the_defence_changes_no_bit(config, tmp_path, method):
    skewed = changed(method, *GROUPS, "federation.dirichlet=0.1")
    support.train(config, tmp_path / "none", *changed(skewed, "federation.defence=none"))

    results = support.train(config, tmp_path / "auto", *skewed)

    assert results["suspects"] == results["defended"] == {}
    assert support.weights(tmp_path / "auto") == support.weights(tmp_path / "none")
