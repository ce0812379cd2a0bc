import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision import datasets

from can_flower.config import Augmentation, DataSettings, Settings
from can_flower.data import sources
from can_flower.data.dataset import Dataset
from can_flower.data.images import crop_and_flip
from can_flower.data.partition import partition
from can_flower.data.tasks import Task, class_order, plan_tasks
from can_flower.errors import InputError
from tests import support


def test_the_class_order_is_that_of_target_and_lander():
    published = [56, 12, 68, 0, 82, 66, 91, 44, 46, 20, 35, 76, 83, 9, 16, 89, 26, 24, 2, 43]

    assert class_order(range(100), 2023)[:20] == published


@pytest.mark.parametrize(
    ("dirichlet", "sizes"),
    [
        (1, [2282, 1664, 2044, 2055, 1955]),
        (0.5, [2007, 2051, 2003, 1669, 2270]),
        (0.1, [2048, 2060, 1488, 1978, 2426]),
        (None, [2000] * 5),
    ],
)
def test_the_partition_is_that_of_target_and_lander(dirichlet, sizes):
    assert [len(share) for share in partition(np.arange(20).repeat(500), 5, dirichlet, 2023)] == sizes


@given(st.integers(1, 40), st.integers(1, 60), st.sampled_from([None, 1e-9, 0.001, 0.01, 1]), st.integers(0, 99))
def test_every_image_goes_to_exactly_one_site(images, sites, dirichlet, seed):
    shares = partition(np.arange(images) % 3, sites, dirichlet, seed)

    assert len(shares) == sites
    assert sorted(np.concatenate(shares)) == list(range(images))


def test_ten_classes_in_three_tasks():
    assert list(map(len, plan_tasks(list("abcdefghij"), Settings(tasks={"count": 3})))) == [4, 3, 3]


@pytest.mark.parametrize(
    ("tasks", "message"),
    [({"count": 3}, "only 2 classes"), ({"classes": [["cat"], ["dogs"]]}, "'dogs'.*nearest is 'dog'")],
)
def test_tasks_that_the_data_cannot_fill_are_refused(tasks, message):
    with pytest.raises(InputError, match=message):
        plan_tasks(["cat", "dog"], Settings(tasks=tasks))


def test_an_old_class_keeps_its_label_when_it_comes_again():
    task = Task([["cat", "dog"], ["dog"], ["fox", "cat"]])

    assert (task.names, task.classes, task.old_count) == (["cat", "dog", "fox"], [2, 0], 2)
    assert task.old_tasks == [range(2), range(2, 2)]


def test_each_image_gets_a_shift_and_a_flip_of_its_own():
    image = torch.tensor([[1, 2], [3, 4]], dtype=torch.uint8).view(1, 2, 2, 1)
    padded = np.pad(image[0, :, :, 0], 1)
    crops = [padded[top : top + 2, left : left + 2] for top in range(3) for left in range(3)]

    drawn = crop_and_flip(image.expand(500, -1, -1, -1), Augmentation(padding=1), torch.Generator().manual_seed(0))

    possible = {tuple(view.ravel()) for crop in crops for view in (crop, crop[:, ::-1])}
    assert {tuple(each.flatten().tolist()) for each in drawn} == possible


def test_images_beyond_the_shifted_fraction_stay_as_they_are():
    images = torch.arange(1, 17, dtype=torch.uint8).view(1, 4, 4, 1).expand(2000, -1, -1, -1)

    drawn = crop_and_flip(images, Augmentation(padding=1, shifted=0.45, flip=False), torch.Generator().manual_seed(0))

    # One shift in nine is none, so 0.55 + 0.45 / 9 stay. The standard error is 0.011.
    assert (drawn == images).flatten(1).all(1).float().mean() == pytest.approx(0.6, abs=0.04)


def test_images_are_normalised_by_channel():
    (batch,) = support.image_set(np.full((1, 8, 8, 3), (255, 0, 51), np.uint8), [0]).in_order()

    expected = [(1 - 0.5071) / 0.2675, -0.4867 / 0.2565, (0.2 - 0.4408) / 0.2761]
    assert batch.images[0, :, 3, 5].tolist() == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("count", "sizes"), [(5, [5]), (128, [128]), (129, [128, 2]), (1, [2])])
def test_an_epoch_has_every_image_and_no_batch_of_one(count, sizes):
    images = support.image_set(support.pictures("red", count), range(count))

    batches = list(images.epoch(128, Augmentation(), torch.Generator()))

    assert [len(batch.labels) for batch in batches] == sizes
    assert set(torch.cat([batch.labels for batch in batches]).tolist()) == set(range(count))


def test_a_held_out_image_stays_held_out_when_others_come():
    pixels = support.pictures("red", 400)
    before = Dataset(pixels[200:], np.zeros(200, int), ["red"]).held_out(0.25)

    assert 30 < before.sum() < 70
    assert (Dataset(pixels, np.zeros(400, int), ["red"]).held_out(0.25)[200:] == before).all()


def test_no_class_is_held_out_whole():
    assert not Dataset(support.pictures("red", 20), np.arange(20), list(map(str, range(20)))).held_out(0.5).any()


@pytest.mark.parametrize("source", ["cifar10", "cifar100"])
def test_cifar_comes_through_torchvision_and_is_never_fetched_unasked(tmp_path, monkeypatch, source):
    data = DataSettings(source=source, path=tmp_path, image_size=8)
    with pytest.raises(InputError, match=r"data\.download=true"):
        sources.load(data, "train", tmp_path)

    class Stored:
        def __init__(self, root, train, download):
            assert (root, train, download) == (tmp_path, False, False)
            self.data, self.targets, self.classes = (np.full((3, 32, 32, 3), 9, np.uint8), [1, 1, 0], ["a", "b"])

    monkeypatch.setattr(datasets, source.upper(), Stored)
    assert sources.load(data, "test", tmp_path).counts() == {"a": 1, "b": 2}
