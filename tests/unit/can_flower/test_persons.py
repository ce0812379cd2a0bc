from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from can_flower.privacy import persons
from can_flower.privacy.setting_aside import set_aside
from client_app.handlers.scores import _thinned
from tests import support


def images_of(groups, labels=None):
    images = support.image_set(np.zeros((len(groups), 8, 8, 3), np.uint8), labels or [0] * len(groups))
    return replace(images, groups=torch.tensor(groups))


def test_a_person_counts_once_in_each_of_their_classes():
    images = images_of([70, 70, 70, 9, -4, -5], [0, 0, 2, 0, 2, 2])

    assert persons.numbered(images).tolist() == [0, 0, 0, 1, 2, 3]
    assert (persons.count(images), persons.class_counts(images, 3).tolist()) == (4, [2, 0, 3])


@pytest.mark.parametrize("size", [1, 2, 5])
def test_a_tally_counts_a_person_once_however_their_images_are_batched(size):
    images = persons.together(images_of([7, 8, 7, 8, 7]))
    has = torch.tensor([[1, 1, 0], [1, 0, 0], [0, 0, 0], [1, 0, 0], [1, 1, 0]]).bool()[images.rows]
    tally = persons.Tally(images, 3)

    for batch in has.split(size):
        tally.add(batch)

    assert tally.counts.tolist() == [2, 1, 0]


def test_a_persons_weights_add_up_to_at_most_one():
    """2¹⁴/√20 is 3663.6."""
    assert [persons.root_weight(count) * 2**14 for count in (1, 4, 20)] == [2**14, 2**13, 3663]
    assert all(0.98 < count * persons.root_weight(count) ** 2 <= 1 for count in range(1, 10_000))


def test_persons_who_are_in_every_class_are_set_aside_whole():
    owners, labels = torch.arange(30).repeat(3), torch.arange(3).repeat_interleave(30)

    assert owners[set_aside(owners, labels, 0.2, 5)].tolist() == [0, 5, 10, 15, 20, 25] * 3


@given(st.lists(st.tuples(st.integers(0, 24), st.integers(0, 3)), min_size=30, max_size=90), st.integers(1, 4))
def test_no_person_is_on_both_sides_and_no_side_of_a_class_has_too_few(images, minimum_count):
    owners, labels = torch.tensor(images).T
    owners = owners.unique(return_inverse=True)[1]

    aside = set_aside(owners, labels, 0.2, minimum_count)

    assert set(owners[aside].tolist()).isdisjoint(owners[~aside].tolist())
    for label in labels[aside].unique():
        assert all(len(owners[side & (labels == label)].unique()) >= minimum_count for side in (aside, ~aside))


def test_thinning_keeps_the_minimum_count_of_persons():
    """Every tenth image would be the first person's."""
    images = images_of([1] * 51 + [2, 3, 4, 5, 6])

    assert _thinned(images, 10, 5).groups.tolist() == [1] * 6 + [2, 3, 4, 5]
