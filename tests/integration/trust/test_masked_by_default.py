"""Deployed sites under their default policy, in runs that leave masks and the defence on ``auto``."""

import shutil

import numpy as np
import pytest
import torch
from flwr.app import Message

from can_flower.errors import FederationError, InputError
from can_flower.head.triangles import as_square
from can_flower.messages import CENSUS, Bundle, decode, encode
from can_flower.models.classifier import Classifier
from client_app.guard.policy import TEMPLATE
from server_app.runs.directory import RunDirectory
from strategies.federation.loop import Federation
from strategies.federation.roster import Roster
from tests import support
from tests.support import grids
from tests.support.trust import CLOSED_FORM, DEPLOYED, FOUR, Sites

AUTO = ("federation.secure_sums=auto", "federation.defence=auto")
UNSCORED = ("data.holdout=0", "data.calibration=0")
HEAD = (*CLOSED_FORM, *AUTO, *UNSCORED)


class Guarded(Sites):
    """Each site has the default policy. ``change(payload, envelope)`` is what a hostile server does to its requests."""

    def __init__(self, root, sites=grids.SITES, holdings=None):
        for site, counts in (holdings or {}).items():
            for name, count in counts.items():
                support.write_folders(root / site / "data", [name], train=count, test=0, seed=ord(site[0]))
        super().__init__(root, list(holdings or sites), **dict.fromkeys(holdings or sites, TEMPLATE))
        self.change = lambda payload, envelope: None

    def deliver(self, message):
        payload, envelope = decode(message.content)
        self.change(payload, envelope)
        return super().deliver(Message(content=encode(payload, envelope), metadata=message.metadata))

    def asked(self, exchange):
        """Return each request of an exchange, as its envelope, with its reply."""
        pairs = ((decode(request.content)[1], reply) for request, reply in self.exchanged)
        return [(envelope, reply) for envelope, reply in pairs if envelope["exchange"] == exchange]


def train(config, sites, *overrides, out="run"):
    return support.train(config, sites.root / out, *overrides, f"federation.sites={len(sites.nodes)}", grid=sites)


def counts_of(run):
    directory = RunDirectory.open(run)
    names = [name for task in directory.manifest.tasks for name in task]
    return dict(zip(names, directory.bundles()["gaussians"].tensors()["counts"].tolist(), strict=True))


@pytest.mark.parametrize("method", [CLOSED_FORM, (*DEPLOYED, "method.name=can-plus", "method.experts=false")])
def test_no_reply_shows_a_sites_sums_or_counts(config, tmp_path, method):
    sites = Guarded(tmp_path, holdings={site: {"red": 40 + len(site), "green": 36} for site in grids.SITES})

    results = train(config, sites, *method, *AUTO)

    assert results["privacy"]["secure_sums"] and results["final_accuracy"] == 100
    for _, reply in sites.exchanged:
        payload = decode(reply.content)[0]
        words = [each.flatten() for bundle in payload.bundles.values() for each in bundle.tensors().values()]
        assert set(payload.values.get("counts", {}).values()) <= {1} and "examples" not in payload.values
        assert all(each.dtype == torch.int64 for each in words)
        assert sum(int((each.abs() < 2**36).sum()) for each in words) <= 1  # One word in 2²⁷ is this small by chance.


@pytest.mark.parametrize(
    ("overrides", "why"),
    [
        (("method.name=can", "method.experts=true"), "method.experts=true needs single replies"),
        (("method.name=lwf", "federation.sites=1"), "a sum needs at least 2 sites"),
        (("method.name=lwf", "federation.staleness=1"), "federation.staleness is for replies that come late"),
    ],
)
def test_a_run_that_cannot_be_masked_says_why_once(config, tmp_path, capsys, overrides, why):
    results = support.train(config, tmp_path, *AUTO, *overrides, "tasks.count=1", "training.rounds=1")

    assert not results["privacy"]["secure_sums"]
    assert " ".join(capsys.readouterr().err.split()).count(f"unmasked, because {why}") == 1


def test_two_sites_mask(config, tmp_path):
    assert train(config, Guarded(tmp_path, ["north", "south"]), *HEAD)["privacy"]["secure_sums"]


@pytest.mark.parametrize("change", [{"minimum_count": 10**6}, {"part": "aside"}, {"sparse": None}])
def test_masks_cancel_only_if_all_sites_had_the_same_request(config, tmp_path, change):
    """The first two would leave the other sites nothing to add, so that the total were north's own sums."""

    def ask_the_others_otherwise(payload, envelope):
        if envelope["exchange"] == "moments" and envelope["site"] != "north":
            payload.values.update({key: each or not payload.values[key] for key, each in change.items()})

    sites = Guarded(tmp_path)
    sites.change = ask_the_others_otherwise

    with pytest.raises(FederationError, match=r"spoilt|not what its peers have sent|has not relayed"):
        train(config, sites, *HEAD)


@pytest.fixture(scope="module")
def summed_by_four(config, tmp_path_factory):
    sites = Guarded(tmp_path_factory.mktemp("four"), FOUR)
    train(config, sites, *HEAD)
    return sites.root


@pytest.mark.parametrize("label", [{}, {"repeat": 7}, {"stage": "0" * 32}, {"session": "another"}])
def test_the_same_images_are_not_summed_again_without_one_site(config, tmp_path, summed_by_four, label):
    sites = Guarded(shutil.copytree(summed_by_four, tmp_path / "sites"))
    sites.change = lambda payload, envelope: envelope.update(label)

    with pytest.raises(FederationError, match="rule `regrouping`"):
        train(config, sites, *HEAD, "method.mirror=true", out="again")

    assert not any(reply.has_content() for _, reply in sites.asked("moments"))


@pytest.mark.parametrize(("names", "policy"), [(FOUR, TEMPLATE), (grids.SITES, "regrouping: true")])
def test_the_remedies_of_that_refusal_work(config, tmp_path, summed_by_four, names, policy):
    sites = Guarded(shutil.copytree(summed_by_four, tmp_path / "sites"), names)
    for site in names:
        sites.set_policy(site, policy)

    train(config, sites, *HEAD, out="again")

    assert set(counts_of(sites.root / "again").values()) == {8 * len(names)}


@pytest.mark.parametrize("step", ["class_counts", "moments"])
def test_no_seed_is_revealed_for_a_sum_that_has_lost_a_site(config, tmp_path, step):
    sites = Guarded(tmp_path, FOUR)
    sites.lose = lambda envelope: (envelope["site"], envelope["exchange"]) == ("east", step)

    train(config, sites, *HEAD)

    assert {tuple(envelope["masks"]["keys"]) for envelope, _ in sites.asked("unmask")} == {tuple(grids.SITES)}
    assert set(counts_of(tmp_path / "run").values()) == {3 * 8}


@pytest.mark.parametrize("names", [["east", "north"], ["central", "east", "far", "north", "south", "west"]])
def test_a_site_that_is_lost_after_its_answer_still_counts(config, tmp_path, names):
    sites = Guarded(tmp_path, names)
    sites.lose = lambda envelope: (envelope["site"], envelope["exchange"]) == ("east", "unmask")

    train(config, sites, *HEAD)

    assert set(counts_of(tmp_path / "run").values()) == {8 * len(names)}
    assert len(sites.asked("moments")) == len(names)


def test_a_site_that_is_asked_again_sends_the_same_reply_and_no_other(config, tmp_path, monkeypatch):
    monkeypatch.setattr(Roster, "abandon", lambda self: None)  # The sites are to think that the run goes on.
    sites = Guarded(tmp_path)
    sites.lose = lambda envelope: envelope["exchange"] == "unmask"
    with pytest.raises(FederationError, match="cannot be taken off"):
        train(config, sites, *HEAD)
    sums = [
        pair for pair in sites.sent("north", "query.exchange") if decode(pair[0].content)[1]["exchange"] == "moments"
    ]
    earlier, last = sums[-2:]

    assert decode(sites.again(last[0]).content) == decode(last[1].content)
    assert "used before" in sites.again(earlier[0]).error.reason


def test_a_class_that_is_spread_thinly_is_learnt_and_one_that_a_site_could_single_out_waits(config, tmp_path):
    holdings = {
        "east": {"red": 2, "green": 9, "blue": 4},
        "north": {"red": 2, "green": 3},
        "south": {"red": 2, "blue": 3},
        "west": {"red": 2, "green": 1, "blue": 1},
    }

    results = train(config, Guarded(tmp_path, holdings=holdings), *HEAD)

    assert counts_of(tmp_path / "run") == {"red": 8, "green": 9, "blue": 0}
    assert results["left_out"] == {"images": 29, "left_out": 12}


def test_images_that_wait_are_learnt_once_enough_have_gathered(config, tmp_path):
    sites = Guarded(tmp_path, holdings={"north": {"red": 9, "blue": 4}, "south": {"red": 6, "blue": 3}})
    train(config, sites, *HEAD)
    sites = Guarded(tmp_path, holdings={"north": {}, "south": {}, "west": {"blue": 2}})

    support.extend(tmp_path / "run", "federation.sites=3", grid=sites)

    gaussians = RunDirectory.open(tmp_path / "run").bundles()["gaussians"].tensors()
    assert sorted(gaussians["counts"].tolist()) == [4 + 3 + 2, 9 + 6]


def test_a_site_believes_no_census_that_the_server_has_changed(config, tmp_path):
    def claim_two_large_sites(payload, envelope):
        if relayed := payload.bundles.get(CENSUS + "class_counts"):
            tensors = relayed.tensors()
            tensors["words/large"][0] += 2
            payload.bundles[CENSUS + "class_counts"] = Bundle.of(tensors)

    sites = Guarded(tmp_path, holdings={"north": {"red": 1, "blue": 9}, "south": {"blue": 9}})
    sites.change = claim_two_large_sites

    with pytest.raises(FederationError, match="not what its peers have sent"):
        train(config, sites, *HEAD)
    assert not sites.asked("unmask")


def test_an_absent_site_adds_its_sums_later_under_its_own_mask(config, tmp_path, capsys):
    sites = Guarded(tmp_path, FOUR)
    # The first four counts are for the check of labels.
    sites.lose = lambda envelope: envelope["exchange"] == "class_counts" and len(sites.asked("class_counts")) == 5
    train(config, sites, *CLOSED_FORM[:2], *CLOSED_FORM[3:], *AUTO, *UNSCORED, "tasks.count=2")

    assert set(counts_of(tmp_path / "run").values()) == {4 * 8}
    assert "east has added what it owed" in capsys.readouterr().err
    assert all(line["masked"] for line in sites.audit("east") if line.get("exchange") == "moments")


def test_a_policy_that_wants_masks_gives_no_sum_alone(config, tmp_path):
    sites = Guarded(tmp_path, holdings={"north": {"red": 9, "blue": 9}, "south": {"pink": 9}})
    sites.set_policy("north", "secure_sums: true")

    with pytest.raises(FederationError, match=r"rule `secure_sums`.*in a sum alone"):
        train(config, sites, *DEPLOYED[:2], "tasks.classes=[[red,blue]]", "method.name=finetune", *AUTO, *UNSCORED)


def test_groups_give_the_same_sum_and_mask_apart(config, tmp_path):
    names = ["central", "east", "far", "north", "south", "west"]
    sites = Guarded(tmp_path, names)

    train(config, sites, *HEAD, "federation.group_size=3")

    assert {tuple(envelope["masks"]["keys"]) for envelope, _ in sites.asked("moments")} == {
        tuple(names[:3]),
        tuple(names[3:]),
    }
    assert set(counts_of(tmp_path / "run").values()) == {6 * 8}


def peeled(second, features):
    """Count the images whose features can be read from a second moment, by taking out one after the other."""
    found = set()
    while True:
        rows = second / second.diagonal().clamp(min=1e-12).sqrt()[:, None]
        gaps = torch.cdist(features, rows[second.diagonal() > 1e-7]).amin(1) / features.norm(dim=1)
        new = set((gaps < 0.02).nonzero().flatten().tolist()) - found
        if not new:
            return len(found)
        found |= new
        second = second - features[list(new)].T @ features[list(new)]


@pytest.mark.parametrize(("names", "masks", "readable"), [(3, "auto", False), (1, "auto", False), (3, "false", True)])
def test_no_image_can_be_peeled_off_the_second_moment(config, tmp_path, monkeypatch, names, masks, readable):
    random, totals = np.random.default_rng(0), []
    pictures = random.integers(0, 256, (names, 2, 5, 8, 8, 3), dtype=np.uint8)
    for site, classes in zip(grids.SITES, pictures, strict=False):
        for name, images in zip(["red", "blue"], classes, strict=True):
            support.write_class(tmp_path / site / "data/train" / name, images)

    def total(federation, request, *arguments, proceed=Federation.total, **named):
        answer = proceed(federation, request, *arguments, **named)
        totals.append((request, federation.settings, as_square(answer["second"])))
        return answer

    monkeypatch.setattr(Federation, "total", total)
    sites = Guarded(tmp_path, grids.SITES[:names])
    train(config, sites, *DEPLOYED, "method.name=closed-form", *UNSCORED, f"federation.secure_sums={masks}")

    ((request, settings, second),) = totals
    network = Classifier(settings, request.descriptor).load(request.feature_extractor.tensors()).eval()
    images = support.image_set(pictures.reshape(-1, 8, 8, 3), [0] * (10 * names))
    with torch.no_grad():
        features = torch.cat([network.backbone(batch.images) for batch in images.in_order()]).double()
    assert bool(peeled(second, features)) == readable


@pytest.mark.parametrize(("masks", "minimum", "shown"), [("auto", 5, False), ("false", 5, False), ("auto", 1, True)])
def test_no_score_is_over_fewer_images_than_the_minimum(config, tmp_path, masks, minimum, shown):
    """The second task has four images, so fewer than five of them are held out."""
    sites = Guarded(tmp_path, holdings={"north": {"red": 30, "green": 30, "blue": 4}, "south": {"red": 30}})
    for site in ("north", "south"):
        sites.set_policy(site, f"minimum_count: {minimum}")
    settings = ("method.name=closed-form", f"method.minimum_count={minimum}", f"federation.secure_sums={masks}")

    results = train(config, sites, *DEPLOYED[:2], "tasks.classes=[[red,green],[blue]]", "data.holdout=0.5", *settings)

    novelty = RunDirectory.open(tmp_path / "run").bundles()["model/calibration"].tensors()["novelty"]
    assert results["accuracy"][1][0] == 100 and novelty[0].any()
    assert (results["accuracy"][1][1] is not None) == bool(novelty[1].any()) == shown
    assert bool(results["evaluation"]["classes"]["blue"]["images"]) == shown


def test_a_policy_holds_scores_to_its_minimum(config, tmp_path):
    with pytest.raises(InputError, match="rule `minimum_count`"):
        train(config, Guarded(tmp_path), *DEPLOYED, "method.name=finetune", "method.minimum_count=1")


@pytest.mark.parametrize(("method", "step"), [("closed-form", ()), ("can-plus", ("method.experts=false",))])
def test_an_unmasked_run_is_extended_under_masks(config, tmp_path, method, step):
    sites = Guarded(tmp_path, holdings={site: {"red": 9, "green": 9} for site in grids.SITES})
    train(config, sites, *DEPLOYED[:2], "tasks.count=1", f"method.name={method}", *UNSCORED)
    sites = Guarded(tmp_path, holdings={site: {"blue": 3} for site in grids.SITES})

    support.extend(tmp_path / "run", "federation.secure_sums=auto", *step, grid=sites)

    assert all(envelope["masks"] for envelope, _ in sites.asked("moments"))
    assert counts_of(tmp_path / "run")["blue"] == 3 * 3
