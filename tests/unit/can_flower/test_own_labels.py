"""A site's check of its own classes against the total, on features whose means and spread are known."""

import pytest
import torch

from can_flower.defence.exchanges import OwnLabelCheck
from can_flower.defence.labels import ClassMeans, Verdict, beyond_one_site, check_own_classes, largest_shares
from can_flower.defence.labels import contribution_to_check as contribution
from tests.support.features import images, moments_of

SWAPPED = (2, 1, 0)


def verdicts(*sites):
    """Return each site's verdict, without its strength."""
    own = [contribution(moments_of(*site)) for site in sites]
    total = {name: sum(each[name] for each in own) for name in own[0]}
    found = [check_own_classes(each, total) for each in own]
    return [each and each._replace(strength=0) for each in found]


@pytest.mark.parametrize(
    ("places", "verdict"),
    [(SWAPPED, Verdict("swapped", ((0, 2),))), ((1, 2, 0), Verdict("mixed")), ([None] * 3, Verdict("shuffled"))],
)
def test_only_the_mislabelled_site_finds_fault(places, verdict):
    assert verdicts(images(places, offset=3), *[images()] * 4) == [verdict, None, None, None, None]


def test_a_wrong_site_that_outweighs_the_others_makes_none_of_them_look_wrong():
    # An honest site finds 40 of the others' 55 repeats swapped, so their gap is −5/11 times its own.
    assert verdicts(images(SWAPPED, repeats=40), *[images()] * 4) == [Verdict("swapped", ((0, 2),)), *[None] * 4]


def test_one_word_against_another_is_no_fault():
    assert verdicts(images(SWAPPED), images()) == [None, None]


def test_other_domains_tiny_sites_and_empty_ones_find_none():
    labels, features = images()
    tiny, empty = (labels[::40], features[::40]), (labels[:0], features[:0])

    assert verdicts(images(offset=torch.tensor([9, -4, 0])), images(), images(), tiny, empty) == [None] * 5


def test_a_total_with_holders_but_no_images_gives_no_verdict():
    own = contribution(moments_of(*images()))

    assert check_own_classes(own, own | {"holders": own["holders"] + 3}) is None


@pytest.mark.parametrize(("counts", "share"), [([9], 1), ([6, 2], 0.75), ([5, 5, 5, 5], 0.25), ([8, 1, 1], 0.8)])
def test_the_largest_share_is_exact_where_the_other_holders_are_alike(counts, share):
    counts = torch.tensor(counts).double()

    assert largest_shares(counts.sum(), counts.square().sum(), torch.tensor(len(counts))) == pytest.approx(share)


@pytest.mark.parametrize(
    ("share", "times", "beyond"),
    [
        (0.5, -0.1, True),  # Half of each class can only close the gap.
        (0.55, -0.29, False),  # It can make it −0.1 times as long, and the allowance is three times that.
        (0.55, -0.31, True),
        (0.8, -0.79, False),  # −0.6, and the allowance is halfway to −1.
        (0.8, -0.81, True),
    ],
)
def test_a_gap_must_be_more_reversed_than_one_other_site_could_make_it(share, times, beyond):
    own, others = (ClassMeans(torch.tensor([[gap], [0.0]]), torch.zeros(2)) for gap in (1, times))

    assert beyond_one_site(own, others, torch.full((2,), share), variance=1)[0, 1] == beyond


@pytest.mark.parametrize("verdict", [None, Verdict("shuffled"), Verdict("swapped", ((0, 2), (1, 3)))])
def test_an_answer_has_the_fault_and_its_classes_but_not_its_strength(verdict):
    answer = OwnLabelCheck.answer_of(verdict and verdict._replace(strength=7))

    assert OwnLabelCheck.verdict_of(answer) == verdict
