import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from can_flower.data.tasks import Task
from can_flower.head import patch_fitting
from can_flower.head.exchanges import PatchClusters, PatchMoments
from can_flower.messages import Bundle
from can_flower.models.patches import Patches, cosines, patches_of, windows
from client_app.handlers.patches import fold_of, patch_clusters, patch_moments
from tests import support
from tests.support.bench import images_of

ABOUT = {"network": "patches-small", "fitted": Bundle.of({}), "layer": 0, "fold": 0, "folds": 1, "length": 75}


def test_a_patch_is_a_window_read_row_by_row():
    maps = torch.arange(18).view(1, 3, 3, 2)

    assert patches_of(maps, 2)[0, [0, 3]].tolist() == [[0, 1, 2, 3, 6, 7, 8, 9], [8, 9, 10, 11, 14, 15, 16, 17]]


def test_windows_and_cosines():
    # The other place is two deviations away, so it weighs e⁻².
    near = 1 / (1 + math.exp(-2))

    torch.testing.assert_close(windows(2, 2), torch.tensor([[near, 1 - near], [1 - near, near]]))
    torch.testing.assert_close(cosines(2), torch.tensor([[1.0, 1], [1, -1]]) / math.sqrt(2))


def test_sums_give_the_whitening_and_the_scale_of_a_filter():
    # About the mean (5, 1), the variances are 9 and 1. A tenth of their mean is 0.5.
    sums = patch_fitting.zero_sums(2, torch.device("cpu"))
    patch_fitting.add_vectors(sums, torch.tensor([[2.0, 0], [2, 2], [8, 0], [8, 2]]))
    spread = patch_fitting.principal_axes(sums)

    assert [each.tolist() for each in spread] == [[5, 1], [9, 1], [[1, 0], [0, 1]]]
    assert patch_fitting.whitening(spread, 0.5).flatten().tolist() == pytest.approx([9.5**-0.5, 0, 0, 1.5**-0.5])
    # The filter (1, 4) answers with a variance of 9 + 16.
    assert patch_fitting.unit_deviation(torch.tensor([[1.0, 4]]).double(), spread).tolist() == [[0.2, 0.8]]


def test_a_direction_turns_to_its_patches_and_stays_if_it_has_none():
    directions, white = torch.eye(2).double(), torch.tensor([[2.0, 0], [0, 1]]).double()

    turned = patch_fitting.next_directions(directions, torch.tensor([[1.0, 4], [0, 0]]).double(), white)

    assert turned.tolist() == [[0.6, 0.8], [0, 1]]


@pytest.mark.parametrize(("signless", "expected"), [(True, [1, -3]), (False, [2, 2])])
def test_the_nearest_filter(signless, expected):
    assert [each.item() for each in patch_fitting.nearest(torch.tensor([1.0, -3, 2]), signless=signless)] == expected


def unmasked_site(images):
    return SimpleNamespace(training_images=images, envelope=SimpleNamespace(masks=None), task=Task([["red"]]))


def test_a_filter_that_few_images_choose_sends_nothing():
    # Filter 0 looks for red and filter 1 for blue. Each image has 16 patches, and all choose its colour.
    network, colours = Patches("patches-small", 8), list(support.COLOURS)
    network.layers[0].filters[0, 0::3] = network.layers[0].filters[1, 2::3] = 1
    data = images_of([colours.index("red")] * 5 + [colours.index("blue")] * 4)
    data.labels.zero_()  # One class, so that the rule for small classes plays no part.

    def answered(minimum_count, groups=None):
        fitted = ABOUT | {"fitted": Bundle.of(network.state_dict())}
        request = PatchClusters(minimum_count=minimum_count, filters=128, **fitted)
        answer = patch_clusters(unmasked_site(replace(data, groups=groups)), request)
        assert answer["sums"].any(1).equal(answer["responses"] != 0)
        return answer["sums"].any(1).nonzero().flatten().tolist()

    assert (answered(4), answered(5), answered(6)) == ([0, 1], [0], [])
    assert answered(4, groups=torch.tensor([1, 2, 3, 4, 4, 5, 6, 5, 7])) == [0]


def test_each_image_is_in_one_fold_and_a_small_fold_sends_nothing():
    data = images_of([0] * 12)
    site = unmasked_site(data)

    def asked(minimum_count, **place):
        return PatchMoments(minimum_count=minimum_count, vectors="patches", **ABOUT | place)

    rows = [fold_of(data, asked(1, fold=fold, folds=3)).rows.tolist() for fold in range(3)]

    assert all(rows) and sorted(row for fold in rows for row in fold) == list(range(12))
    assert patch_moments(site, asked(12))["count"] == 12 * 16
    assert not any(each.any() for each in patch_moments(site, asked(13)).values())
    pairs = replace(data, groups=torch.arange(12) // 2)
    assert [len(fold_of(pairs, asked(count))) for count in (6, 7)] == [12, 0]
