"""The rules for a round's replies, and for CAN's scores, against arithmetic."""

import pytest
import torch
from torch import nn

from can_flower.messages import COMPANION, Payload
from can_flower.messages.exchange import Reveals
from can_flower.messages.training import Update
from can_flower.methods.can import Expertise
from strategies.defence.directions import cosines
from strategies.defence.sizes import count_findings, count_scales, reference_size
from strategies.defence.suspects import DEFENDED, suspects_of
from tests.support import image_set
from tests.support.made_up import doubles, filled, reply, run_round, strategy_among

SITES = list("abcde")
WEIGHT, MEAN, VARIANCE = (f"backbone.stages.0.{name}" for name in ("0.weight", "1.running_mean", "1.running_var"))


def among(sites=SITES, defence="robust", answer=None, history=(["cat", "dog", "owl"],), **overrides):
    """The global model is all zeros, and the learning rate constant."""
    overrides = {"method.name": "finetune", "training.schedule": "constant", "federation.quorum": 0.1} | overrides
    strategy = strategy_among(sites, list(history), answer, **overrides, **{"federation.defence": defence})
    strategy.model.load(filled(strategy, 0))
    return strategy


def conclude(strategy, changes, number=5, examples=None, **sent):
    """Each site moves every number of the model by its change, or as its tensors say."""
    replies = [
        reply(site, each if isinstance(each, dict) else filled(strategy, each), (examples or {}).get(site, 100), **sent)
        for site, each in changes.items()
    ]
    return run_round(strategy, number, replies)[0]


def value(weights, name=WEIGHT):
    return pytest.approx(weights[name].flatten()[0].item(), rel=1e-4)


def suspects(strategy):
    return suspects_of(strategy.state.values)


@pytest.mark.parametrize(("sites", "rank"), [(1, 1), (2, 2), (3, 2), (6, 2), (7, 3), (10, 4), (100, 34)])
def test_the_reference_size_is_beyond_the_reach_of_fewer_than_a_third(sites, rank):
    assert reference_size(range(1, sites + 1)) == sites + 1 - rank


def test_a_count_is_capped_from_4_reference_sizes_and_named_from_20():
    def judged(claim, others=(200, 100, 5)):
        counts = dict(zip("abcd", (claim, *others), strict=False))
        return count_scales(counts), list(count_findings(counts))

    assert judged(800) == ({}, []) and judged(1000) == ({"a": 0.2}, []) and judged(4000) == ({"a": 0.05}, [])
    assert judged(5000) == ({"a": 0.04}, ["a"])
    assert judged(5000, [200]) == ({"a": 0.04}, [])  # Two sites are too few to name one.
    assert judged(200, [2, 1]) == ({}, [])  # No reference size is below 50.


@pytest.mark.parametrize(("defence", "mean"), [("robust", (2 + 4) / 5), ("none", (2000 + 4) / 1004)])
def test_an_inflated_site_weighs_as_much_as_the_largest_other(defence, mean):
    strategy = among(defence=defence)

    weights = conclude(strategy, dict.fromkeys(SITES, 1) | {"c": 2}, examples={"c": 100_000})

    assert value(weights) == mean
    assert suspects(strategy) == {"c": "In task 1, it claims 100,000 images, where other large sites have 100."}


@pytest.mark.parametrize(
    ("change", "mean", "named"), [(5.5, (5.5 + 6) / 5, False), (7, (2 + 6) / 5, False), (21, 6 / 4, True)]
)
def test_a_change_is_shortened_from_3_reference_sizes_and_left_out_from_10(change, mean, named):
    strategy = among()

    weights = conclude(strategy, {"a": change, "b": 2, "c": 2, "d": 1, "e": 1})

    assert value(weights) == mean and value(weights, MEAN) == mean and ("a" in suspects(strategy)) == named


def test_without_the_defence_a_scaled_site_is_named_once_and_counts(capsys):
    strategy = among(defence="none")

    for number in (5, 6):
        weights = conclude(strategy, dict.fromkeys(SITES, 1) | {"b": 96}, number)

    assert value(weights) == 20 and DEFENDED not in strategy.state.values
    assert "96 times as long" in suspects(strategy)["b"] and capsys.readouterr().err.count("b looks wrong") == 1


def test_a_site_with_more_images_may_go_further_unnamed():
    strategy = among(defence="none")

    conclude(strategy, dict.fromkeys(SITES, 1) | {"a": 25}, examples={"a": 300})

    assert not suspects(strategy)


def test_sites_with_nothing_to_learn_are_no_reference_size():
    strategy = among()
    idle = [reply(site, filled(strategy, 0.01), loss=0.001) for site in "bcde"]

    weights, _ = run_round(strategy, 5, [reply("a", filled(strategy, 1)), *idle])

    assert value(weights) == 1.04 / 5 and not suspects(strategy)


def test_a_named_site_stays_out_until_the_task_ends():
    strategy = among()
    conclude(strategy, dict.fromkeys(SITES, 1) | {"a": 100})

    assert value(conclude(strategy, dict.fromkeys(SITES, 1) | {"a": 2}, 6)) == 1 and "a" not in strategy.accepted
    assert value(conclude(strategy, {"a": 2}, 7)) == 0  # Nobody else came, so the model stays.
    strategy.task = strategy.sites.roster.task = type(strategy.task)([["cat", "dog", "owl"], ["cat"]])
    assert value(conclude(strategy, dict.fromkeys(SITES, 1) | {"a": 2})) == 6 / 5
    assert strategy.state.values[DEFENDED] == {"a": {"left_out": 3, "reduced": 0}}


def test_a_round_of_one_site_is_measured_by_earlier_rounds_at_their_learning_rate():
    strategy = among(**{"training.schedule": "steps", "training.rounds": 10})
    conclude(strategy, dict.fromkeys(SITES, 1), 5)

    # From round 6 the rate is a tenth, so 0.5 is five reference sizes.
    assert value(conclude(strategy, {"a": 0.5}, 6)) == 0.1


def test_two_sites_are_too_few_to_name_one():
    strategy = among(["a", "b"])

    assert value(conclude(strategy, {"a": 1000, "b": 1}, 1)) == 1 and not suspects(strategy)


def test_a_companion_is_measured_and_shortened_apart():
    strategy, companion = among(list("abc")), nn.Linear(1, 1, bias=False)
    nn.init.ones_(companion.weight)
    strategy.share_companion(companion)
    own = {"a": 1 + 8.0, "b": 1 + 2.0, "c": 1 - 1.0}
    replies = [reply(site, filled(strategy, 1), companion={"weight": torch.tensor([[own[site]]])}) for site in own]

    weights, _ = run_round(strategy, 5, replies)

    assert strategy.state.bundles[COMPANION].tensors()["weight"].item() == pytest.approx(1 + (2 + 2 - 1) / 3)
    assert value(weights) == 1


def test_a_variance_below_zero_is_named():
    strategy = among()
    broken = filled(strategy, 1)
    broken[VARIANCE][0] = -0.1

    assert value(conclude(strategy, dict.fromkeys(SITES, 1) | {"d": broken}), VARIANCE) == 1
    assert list(suspects(strategy)) == ["d"]


def test_cosines_are_to_the_sum_of_the_others_directions():
    changes = {"a": [30, 40], "b": [2, 0], "c": [0, 5], "idle": [-1, 0]}
    updates = {site: Update(doubles(w=each), 1, float(site != "idle")) for site, each in changes.items()}

    found = cosines(updates, doubles(w=[0, 0]))

    # b and c add up to (1, 1), and are at right angles. a and c add up to (0.6, 1.8), and their cosine is 0.8.
    assert found["a"] == pytest.approx((1.4 / 2**0.5, 0)) and found["b"] == pytest.approx((0.6 / 3.6**0.5, 0.8))
    assert found["idle"] == pytest.approx((-1.6 / (1.6**2 + 1.8**2) ** 0.5, (0.6 + 0.8 + 0) / 3))


@pytest.mark.parametrize("others", [4, 5, 49])
def test_a_cosine_does_not_grow_with_the_number_of_sites(others):
    axes = torch.eye(others + 2, dtype=torch.float64)
    changes = {str(site): 0.5 * axes[0] + 0.75**0.5 * axes[site + 2] for site in range(others)}
    changes["odd"] = -0.6 * axes[0] + 0.8 * axes[1]
    updates = {site: Update({"w": each}, 1, 1.0) for site, each in changes.items()}

    # Four of the others add up to 2 on the first axis, and to a squared length of 4 + 4 × 0.75.
    assert cosines(updates, {"w": 0 * axes[0]})["odd"] == pytest.approx((-0.6 * 2 / 7**0.5, 0.25))


@pytest.mark.parametrize(("number", "mean", "named"), [(1, 1, True), (4, (4 - 1) / 5, False)])
def test_a_flipped_sign_shows_early_in_a_task(number, mean, named):
    strategy = among()
    flipped = {name: each * 0 if "_var" in name else each for name, each in filled(strategy, -1).items()}

    assert value(conclude(strategy, dict.fromkeys(SITES, 1) | {"e": flipped}, number)) == mean
    assert ("sign were flipped" in suspects(strategy).get("e", "")) == named


def test_a_site_named_for_its_sign_is_not_then_blamed_for_its_labels():
    strategy = among(defence="none")
    flipped = {name: each * 0 if "_var" in name else each for name, each in filled(strategy, -1).items()}

    for number in (1, 2):
        strategy.model.load(filled(strategy, 0))
        conclude(strategy, dict.fromkeys(SITES, 1) | {"e": flipped}, number)

    assert suspects(strategy) == {"e": "In task 1, its change points against the others', as if its sign were flipped."}


def test_an_opposed_change_names_the_classes_that_it_opposes_most():
    strategy = among(defence="none")
    honest = filled(strategy, 1)
    honest["head.weight"] = torch.eye(3, 128)
    opposed = {name: each if "running" in name else -each for name, each in honest.items()}
    opposed["head.weight"] = torch.eye(3, 128)[[2, 1, 0]]

    conclude(strategy, dict.fromkeys(SITES, honest) | {"b": opposed}, 1)

    assert list(suspects(strategy)) == ["b"] and "'cat' and 'owl', which may be swapped" in suspects(strategy)["b"]


@pytest.mark.parametrize(
    ("holding", "statistics", "named"),
    [
        ({"cat": 90, "owl": 10}, 1, ["b", "c"]),
        ({"cat": 91, "owl": 9}, 1, ["c"]),
        ({"cat": 100}, 1, ["c"]),
        ({"cat": 100}, -1, ["b", "c"]),
    ],
)
def test_a_site_of_nearly_one_class_may_oppose_the_others_unless_its_statistics_do_too(holding, statistics, named):
    strategy = among(list("abcdefghij"), holdings={"b": holding})

    def opposed(mean):
        changes = {"running_mean": mean, "running_var": max(mean, 0)}
        return {name: each * changes.get(name.split(".")[-1], -1) for name, each in filled(strategy, 1).items()}

    conclude(strategy, dict.fromkeys("adefghij", 1) | {"b": opposed(statistics), "c": opposed(1)}, 1)

    assert sorted(suspects(strategy)) == named


def test_a_method_that_combines_gets_the_defended_updates():
    strategy, seen = among(), {}
    strategy.combine = lambda updates: seen.update(updates) or filled(strategy, 0)

    conclude(strategy, {"a": 100, "b": 1, "c": 1, "d": 1, "e": 1}, examples={"b": 1000})

    assert {site: update.examples for site, update in seen.items()} == dict.fromkeys("bcde", 100)


def can(defence, answers):
    """Each site has one image of each class, and the buffer has 20."""
    overrides = {"method.name": "can", "method.buffer_size": 20, "training.rounds": 1}
    history = (["p"], ["q"], ["r"])
    strategy = among(
        list("abc"),
        defence,
        lambda site, name, _: Payload() if name == "label_check" else doubles(**answers[site]),
        history,
        **overrides,
    )
    pool = image_set(torch.zeros(90, 8, 8, 3, dtype=torch.uint8), torch.arange(90) % 2)
    strategy.state.bundles |= {"pool": pool.pack(), "teacher": strategy.model.pack()}
    return strategy


@pytest.mark.parametrize(("defence", "experts"), [("robust", "bcb"), ("none", "aaa")])
def test_no_expert_scores_more_than_its_images_allow(defence, experts):
    # At best (20 + 1) / (20 + 2) on an old class, and (1 + 1) / (1 + 2) on the new one.
    scores = {"a": [21 / 22, 0.9, 0.7], "b": [21 / 22, 0.1, 2 / 3], "c": [0.5, 0.5, 0.5]}
    strategy = can(defence, {site: {"scores": row} for site, row in scores.items()})
    strategy.record("budgets", {})
    conclude(strategy, dict.fromkeys("abc", 1), 1)

    strategy.choose_experts()

    assert "".join(strategy.state.values["records"]["experts"][2].values()) == experts
    assert suspects(strategy) == {"a": "In task 3, it claims more expertise on 'r' than its images could show."}


@pytest.mark.parametrize(("defence", "budgets"), [("robust", [10, 10]), ("none", [15, 5])])
def test_no_forgetting_weight_is_above_one_over_epsilon(defence, budgets):
    strategy = can(defence, {"a": {"weights": [21, 7]}, "b": {"weights": [20, 5]}, "c": {"weights": [1, 1]}})

    strategy.before_task()

    assert strategy.state.values["records"]["budgets"][2] == {"a": budgets, "b": [16, 4], "c": [10, 10]}
    assert list(suspects(strategy)) == ["a"]


class Summed(Expertise):
    combine = "sum"


class Averaged(Expertise):
    combine = "mean"


class Features(Summed):
    reveals = Reveals.FEATURE_SUMS


def scoring(scores, defence="robust", **more):
    def answer(site, *_):
        return doubles(scores=[scores[site]])

    return among(list(scores), defence, answer, declaring=[Expertise, Summed, Averaged, Features], **more)


def test_a_site_that_is_left_out_is_in_no_other_answer():
    strategy = scoring({"a": 1, "b": 0.25, "c": 0.5})
    conclude(strategy, {"a": 100, "b": 1, "c": 1})

    assert list(strategy.sites.each(Expertise(classes=1))) == ["b", "c"]
    assert [strategy.sites.total(each(classes=1))["scores"].item() for each in (Summed, Averaged)] == [0.75, 0.375]


@pytest.mark.parametrize(
    ("defence", "images", "total", "named"),
    [("robust", 1, 3 / 32, True), ("none", 1, 1 + 3 / 32, True), ("robust", 2, 1 + 3 / 32, False)],
)
def test_any_sum_of_features_is_left_out_from_10_times_what_its_images_would_give(defence, images, total, named):
    strategy = scoring({"a": 1, "b": 1 / 16, "c": 1 / 32}, defence, holdings={"a": {"cat": 3 * images}})

    assert strategy.sites.total(Features(classes=1))["scores"].item() == total
    assert ("16 times as large" in suspects(strategy).get("a", "")) == named
