"""The rules for sums of features, against arithmetic."""

import weakref

import pytest
import torch

from can_flower.defence.labels import ClassMeans, gap_products, looks_shuffled, reversals
from can_flower.head import gaussian
from can_flower.head.exchanges import Moments
from can_flower.messages import Bundle, Payload
from can_flower.models.descriptor import DescriptorOptions
from client_app.simulation.bad_sites import altered_sums
from strategies.defence import sums
from strategies.defence.suspects import DEFENDED, suspects_of
from tests.support.features import CORNERS, images, moments_of
from tests.support.made_up import doubles, strategy_among

NAMES = ["cat", "dog", "owl"]
REQUEST = Moments(descriptor=DescriptorOptions(), classes=3, width=3, minimum_count=1, feature_extractor=Bundle.of({}))


def federation(answers, defence="robust"):
    asked = []

    def answer(site, *_):
        asked.append(site)
        return answers[site]

    overrides = {"method.name": "closed-form", "federation.defence": defence}
    return strategy_among(list(answers), [NAMES], answer, **overrides), asked


def four_and(bad):
    return {site: moments_of(*images()) for site in "abde"} | {"c": bad}


def test_gap_products_ignore_what_is_added_to_every_class():
    left, right = torch.tensor([[1.0, 0], [0, 2], [0, 0]]), torch.tensor([[0.0, 3], [1, 0], [0, 0]])

    # (1, −2)·(−1, 3), (1, 0)·(0, 3) and (0, 2)·(1, 0).
    assert gap_products(left + 5, right - 7).tolist() == [[0, -7, 0], [-7, 0, 0], [0, 0, 0]]


@pytest.mark.parametrize(
    ("own_gap", "images", "holders", "strength"),
    [
        ((-2, 0), 21, (2, 1), 4),  # Its deviation is √(2/21 × 4 × 2) = 0.873, and 4 is over 4.5 of those.
        ((-2, 0), 20, (2, 1), 0),  # 0.894 × 4.5 is over 4.
        ((-2, 0), 1000, (1, 1), 0),  # One word against another.
        ((-2, 6), 1000, (2, 1), 4),  # The cosine is −0.316,
        ((-2, 7), 1000, (2, 1), 0),  # and here −0.275.
        ((2, 0), 1000, (2, 1), 0),
    ],
)
def test_a_gap_is_reversed_only_beyond_doubt(own_gap, images, holders, strength):
    variances = torch.full((2,), 1 / images)
    own, others = (ClassMeans(torch.tensor([gap, (0, 0)]).float(), variances) for gap in (own_gap, (2, 0)))

    assert reversals(own, others, torch.tensor(holders)).tolist() == [[0, strength], [0, 0]]


@pytest.mark.parametrize(("own_gap", "others_gap", "found"), [(0.2, 2, True), (0.7, 2, False), (0, 0.5, False)])
def test_classes_look_shuffled_where_only_the_others_tell_them_apart(own_gap, others_gap, found):
    # With 100 images in each of two classes, a gap g gives 50·g², of which chance gives 2, give or take 2.
    # So the site has 0, 22.5 or −2 where 198, 198 or 10.5 is expected. The limit on both is 8 × 2.
    own, others = (
        ClassMeans(torch.tensor([[gap, 0], [0, 0.0]]), torch.full((2,), 0.01)) for gap in (own_gap, others_gap)
    )

    assert looks_shuffled(own, others, variance=2) == found


@pytest.mark.parametrize(
    ("changed", "possible"),
    [
        ({}, True),
        ({"sums": [[4.5, 2]]}, False),  # 4.5² / 2 is above 10.
        ({"second": [10, 13, 2]}, False),  # Its length is above its trace.
        ({"second": [10, 4, -2]}, False),
        ({"second": [10, 3, 2]}, False),  # The scatter [[2, −1], [−1, 0]] has a negative eigenvalue.
        ({"counts": [0]}, False),
        ({"counts": [2.5]}, False),
        ({"cross": [[5, 0], [0, 0]]}, False),  # Above √(2 × 12).
        ({"old_sum": [2, 1]}, False),  # 5 is above 2 × 2.
    ],
)
def test_sums_that_no_images_could_give(changed, possible):
    # The features (1, 1) and (3, 1), which were (1, 0) and (0, 1).
    true = {"counts": [2], "sums": [[4, 2]], "second": [10, 4, 2]}
    true |= {"old_sum": [1, 1], "old_second": [1, 0, 1], "cross": [[1, 1], [3, 1]]}

    assert sums.possible(doubles(**true | changed)) == possible


@pytest.mark.parametrize(("trace", "possible"), [(1010 + 31, True), (1010 + 33, False), (-31, True), (-33, False)])
def test_noisy_sums_are_given_eight_deviations(trace, possible):
    # Two counts and two squares, each with noise of deviation 2: 8 × 2 × √4 = 32.
    moments = doubles(counts=[1003, -3], sums=[[9, 9], [-9, 9]], second=[trace / 2, 0, trace / 2])

    assert sums.summarise_noisy(moments, deviation=2).possible == possible


@pytest.mark.parametrize(
    ("changed", "possible"),
    [
        ({"counts": [116, -16]}, True),
        ({"counts": [117, -17]}, False),  # Eight deviations are 16.
        ({"sums": [[135, 0], [0, 0]]}, True),  # 1.01 × 100 + 2 × 16 + 2 × √2 = 135.8.
        ({"sums": [[136, 0], [0, 0]]}, False),
        ({"second": [50, 72, 50]}, True),  # The eigenvalue 50 − 72, against −(0.5 + 2 × 2 × √2 + 16) = −22.2.
        ({"second": [50, 73, 50]}, False),
    ],
)
def test_noise_explains_only_so_much_of_a_count_a_norm_or_a_negative_eigenvalue(changed, possible):
    true = {"counts": [100, 0], "sums": [[0, 0], [0, 0]], "second": [50, 0, 50]}

    assert sums.summarise_noisy(doubles(**true | changed), deviation=2).possible == possible


@pytest.mark.parametrize(("square", "possible"), [(2, True), (2.1, False)])
def test_features_of_unit_length_have_squares_that_add_up_to_their_count(square, possible):
    assert sums.possible(doubles(counts=[2], sums=[[0]], second=[square]), unit_length=True) == possible


BAD = {
    "'cat' and 'owl' look swapped": moments_of(*images((2, 1, 0), offset=3)),
    "contradict": moments_of(*images((1, 2, 0))),
    "shuffled": moments_of(*images([None] * 3)),
    "sign flipped": altered_sums(moments_of(*images()), "flipped", -1),
    "look scaled": altered_sums(moments_of(*images()), "scaled", 100),
    "6 times as long": moments_of(images()[0], 6 * images()[1]),
    "0.1 times as long": moments_of(images()[0], images()[1] / 10),
}


@pytest.mark.parametrize("reason", BAD)
def test_a_bad_site_is_named_and_the_sum_is_that_of_the_others(reason):
    strategy, asked = federation(four_and(BAD[reason]))

    total = strategy.sites.total(REQUEST)

    assert total["counts"].tolist() == [160] * 3 and total["sums"].equal(160 * 6 * torch.eye(3).double())
    assert total["second"].tolist() == [480 + 160 * 36, 0, 480 + 160 * 36, 0, 0, 480 + 160 * 36]
    ((site, text),) = suspects_of(strategy.state.values).items()
    assert site == "c" and reason in text and len(asked) == 10


def test_without_the_defence_it_is_named_and_counts():
    strategy, asked = federation(four_and(moments_of(*images((1, 0, 2)))), "none")

    assert strategy.sites.total(REQUEST)["sums"][0].tolist() == [160 * 6, 40 * 6, 0] and len(asked) == 5
    assert suspects_of(strategy.state.values) == {"c": "In task 1, its classes 'cat' and 'dog' look swapped."}


def test_a_site_of_another_domain_is_neither_named_nor_asked_again():
    strategy, asked = federation(four_and(moments_of(*images(offset=torch.tensor([9, -4, 0])))))

    assert strategy.sites.total(REQUEST)["counts"].tolist() == [200] * 3
    assert len(asked) == 5 and not strategy.state.values


@pytest.mark.parametrize(("offset", "named"), [((1, -1, 0), True), ((0.3, -0.3, 0), False), ((4, 4, 4), False)])
def test_a_shift_is_named_if_it_is_large_and_across_the_images_own_variation(offset, named):
    # All three features share a part of variance 9. Whitening, with its shrinkage, multiplies a square along (1, 1, 1)
    # by 1/2.85 and one across it by 1/0.15. Over the variance of 10, (3, −3, 0) has the square 1.8, so 12 in all.
    labels, features = images()
    labels, features = labels.repeat(2), torch.cat([features + 3, features - 3])
    shifted = moments_of(labels, features + 3 * torch.tensor(offset))
    strategy, asked = federation({site: moments_of(labels, features) for site in "abde"} | {"c": shifted})

    assert strategy.sites.total(REQUEST)["counts"].tolist() == [400] * 3 and len(asked) == 5
    assert ["shifted" in each for each in suspects_of(strategy.state.values).values()] == [True] * named
    assert set(suspects_of(strategy.state.values)) <= {"c"}


def test_two_bad_sites_of_seven_are_both_named():
    swapped = moments_of(*images((1, 0, 2)))
    strategy, _ = federation(four_and(swapped) | {"f": swapped, "g": moments_of(*images())})

    assert strategy.sites.total(REQUEST)["counts"].tolist() == [200] * 3
    assert list(suspects_of(strategy.state.values)) == ["c", "f"]


def test_inflated_sums_are_scaled_to_the_reference_size():
    strategy, _ = federation(four_and(altered_sums(moments_of(*images(offset=1)), "inflated", 1000)))

    total = strategy.sites.total(REQUEST)

    assert total["counts"].tolist() == pytest.approx([200] * 3)
    assert total["sums"][0].tolist() == pytest.approx([200 * 6 + 40, 40, 40])
    assert strategy.state.values[DEFENDED] == {"c": {"left_out": 0, "reduced": 1}}


def test_an_inflated_site_does_not_make_honest_ones_look_shifted():
    # Its images do not vary along (1, −1, 0), and lie √2 from the others' there. The others vary that much.
    labels, features = images(offset=torch.tensor([1, -1, 0]))
    features[:, 1] += (CORNERS[:, 0] - CORNERS[:, 1]).repeat(15)
    strategy, _ = federation(four_and(altered_sums(moments_of(labels, features), "inflated", 1000)))

    strategy.sites.total(REQUEST)

    assert list(suspects_of(strategy.state.values)) == ["c"]


def test_a_class_keeps_its_mean_when_capping_leaves_it_less_than_an_image():
    capped = gaussian.gaussians_of(doubles(counts=[0.25], sums=[[1]], second=[4]))
    merged = gaussian.merge(capped, gaussian.gaussians_of(doubles(counts=[0.25], sums=[[2]], second=[16])))

    assert (capped.means.item(), merged.means.item(), merged.scatter.item()) == (4, 6, 0.5 * 2**2)


def test_a_site_that_turns_bad_when_asked_again_is_left_out_too():
    answers = four_and(BAD["shuffled"])

    def answer(site, *_):
        own, answers[site] = answers[site], BAD["look scaled"] if site == "a" else answers[site]
        return own

    overrides = {"method.name": "closed-form", "federation.defence": "robust"}
    strategy = strategy_among(list(answers), [NAMES], answer, **overrides)

    assert strategy.sites.total(REQUEST)["counts"].tolist() == [120] * 3


@pytest.mark.parametrize(("places", "count"), [((0, 1, 2), 40), ((0, 2, 1), 0)])
def test_one_site_alone_is_compared_with_the_stored_gaussians(places, count):
    strategy, _ = federation(four_and(moments_of(*images(places))))
    strategy.state.bundles["gaussians"] = Bundle.of(gaussian.gaussians_of(moments_of(*images(repeats=20)))._asdict())

    assert strategy.sites.total(REQUEST, {"c": Payload()})["counts"].tolist() == [count] * 3
    assert list(suspects_of(strategy.state.values)) == ([] if count else ["c"]) and list(strategy.sites.answered) == [
        "c"
    ]


def test_two_sites_are_too_few_to_name_one():
    strategy, _ = federation({"a": moments_of(*images()), "b": moments_of(*images((1, 0, 2)))})

    assert strategy.sites.total(REQUEST)["counts"].tolist() == [80] * 3 and not strategy.state.values


def test_the_second_moments_are_not_held_together(monkeypatch):
    strategy, _ = federation(four_and(BAD["shuffled"]))
    seconds, alive = [], []

    def summarise(moments, proceed=sums.summarise, **terms):
        seconds.append(weakref.ref(moments["second"]))
        alive.append(sum(each() is not None for each in seconds))
        return proceed(moments, **terms)

    monkeypatch.setattr(sums, "summarise", summarise)
    strategy.sites.total(REQUEST)

    assert len(alive) == 10 and max(alive) <= 2


def test_a_simulated_shift_is_that_of_every_image():
    labels, features = images()
    old = features.flip(1)

    # Each feature has the variance 1 + 8, so half a deviation is 1.5.
    shifted = altered_sums(moments_of(labels, features, old), "shifted", 0.5)

    torch.testing.assert_close(shifted, moments_of(labels, features - 1.5, old))
