"""A server whose requests say what is not so: a site believes none of it."""

import pytest
from flwr.app import Message

from can_flower.messages import ANSWER, Bundle, decode, encode
from tests import support
from tests.support import grids
from tests.support.trust import CLOSED_FORM, Sites


@pytest.fixture(scope="module")
def sites(config, tmp_path_factory):
    """North, after an unmasked run with patch filters, scores and calibration. It has one yellow image."""
    sites = Sites(tmp_path_factory.mktemp("requests"), ["north"], north="minimum_count: 5")
    support.write_folders(sites.root / "north/data", ["red", "green"], train=40, test=0)
    support.write_folders(sites.root / "north/data", ["yellow"], train=1, test=0)
    run = (*CLOSED_FORM[:2], *CLOSED_FORM[-2:], "tasks.classes=[[red,green]]", "federation.sites=1")
    support.train(config, sites.root / "run", *run, "method.random_features=8", "data.holdout=0.2", grid=sites)
    support.train(config, sites.root / "patches", *run, "method.patches=true", "data.holdout=0", grid=sites)
    return sites


def refusal(sites, name, values=None, **fields):
    def change(payload, envelope):
        payload.values.update(values or {})
        envelope.update(fields)

    reply = sites.again(sites.first(name), change)
    return reply.error.reason if reply.has_error() else "It answered."


@pytest.mark.parametrize(
    ("classes", "fields"),
    [(1000, {"history": [["yellow"] * 1000]}), (1, {"history": [["yellow"]], "domains": [[""] * 1000]})],
)
def test_one_image_cannot_be_named_a_thousand_times(sites, classes, fields):
    assert "names one thing twice" in refusal(sites, "moments", {"classes": classes}, **fields)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"split": {"scoring": 0.99}}, "envelope.split.scoring"),
        ({"split": {"calibration": -1}}, "envelope.split.calibration"),
        ({"split": {"scoring": float("nan")}}, "envelope.split.scoring"),
        ({"earlier_stages": ["a"] * 1000}, "envelope.earlier_stages"),
        ({"stage": "a", "earlier_stages": ["a"]}, "among the earlier ones"),
        ({"domains": [[], []]}, "different numbers of tasks"),
        ({"history": [[*map(str, range(10_000))]], "domains": [[*map(str, range(10_000))]]}, "pairs of a domain"),
        ({"round": -1}, "envelope.round"),
    ],
)
def test_a_malformed_envelope_is_refused_by_name(sites, fields, cause):
    assert cause in refusal(sites, "moments", **fields)


@pytest.mark.parametrize(
    ("name", "values", "cause"),
    [
        ("moments", {"classes": 1}, "does not fit"),
        ("moments", {"width": 10**7}, "memory cannot hold"),
        ("moments", {"part": "fitted", "set_aside": 0.99}, "request.set_aside"),
        ("patch_spread", {"vectors": "channels", "length": 8 * 8 * 3}, "does not fit"),  # The images themselves.
        ("patch_spread", {"fold": 1}, "does not fit"),
        ("patch_spread", {"folds": 0}, "request.folds"),
        ("patch_spread", {"layer": -1}, "request.layer"),
        ("patch_clusters", {"filters": 127}, "does not fit"),
        ("evaluate", {"classes": 1}, "does not fit"),
        ("evaluate", {"tasks": 2}, "does not fit"),
        ("evaluate", {"blueprint": {"committee": {"members": 10**6, "gated": False}}}, "does not fit"),
        ("query.calibrate", {"held_tasks": [-1]}, "does not fit"),
    ],
)
def test_a_request_must_fit_its_task_and_its_network(sites, name, values, cause):
    assert refusal(sites, name) == "It answered."
    assert cause in refusal(sites, name, values)


def test_a_scored_head_must_have_the_tasks_classes(sites):
    def one_more_class(payload, envelope):
        head = Bundle.of({name: each[[0, 1, 1]] for name, each in payload.bundles["scored_head"].tensors().items()})
        payload.bundles["scored_head"], envelope["digests"]["scored_head"] = head, head.digest

    assert "does not fit" in sites.again(sites.first("evaluate"), one_more_class).error.reason


def test_a_worker_keeps_no_alias_from_an_earlier_message(sites):
    """The account charges the names in the message at hand."""
    request, counts = sites.first("moments"), []
    for aliases in ({"blue": "red"}, {}):
        payload, envelope = decode(request.content)
        envelope.update(aliases=aliases, split={}, session="one worker")
        message = Message(encode(payload, envelope), request.metadata.dst_node_id, "query.exchange")
        reply = super(grids.Hosts, sites).deliver(message)
        counts.append(decode(reply.content)[0].bundles[ANSWER].tensors()["counts"].tolist())

    assert counts == [[48, 40], [40, 40]]


@pytest.mark.parametrize("method", ["fedweit", "pfeddil"])
def test_an_honest_committee_fits(config, tmp_path, method):
    sites, brief = Sites(tmp_path, ["north"]), ("training.rounds=1", "training.epochs=1", "federation.sites=1")
    run = (*CLOSED_FORM[:2], *brief, "tasks.count=2", f"method.name={method}", "data.holdout=0.3")
    support.train(config, tmp_path / "run", *run, grid=sites)

    assert sites.sent("north", "evaluate") and all(reply.has_content() for _, reply in sites.exchanged)
