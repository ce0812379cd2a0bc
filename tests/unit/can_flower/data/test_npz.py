"""The usual spellings of an .npz, and images too large to hold."""

import re
import tracemalloc
import zipfile
from types import SimpleNamespace

import numpy as np
import pytest

from can_flower.config import DataSettings
from can_flower.data import npz, resources, sources
from can_flower.errors import InputError
from tests import support


def grey(*levels):
    return np.array(levels, np.uint8)[:, None, None].repeat(8, 1).repeat(8, 2)


def load(folder, split="train", changes=None, save=np.savez, **content):
    if content:
        save(folder / "data.npz", **content)
    data = DataSettings(**{"source": "npz", "path": folder / "data.npz", "image_size": 8} | (changes or {}))
    return sources.load(data, split, folder)


def seen(collection):
    return [
        (collection.names[label], int(x[0, 0, 0]))
        for label, x in zip(collection.labels, collection.pixels, strict=True)
    ]


@pytest.mark.parametrize(
    "keys",
    [
        "train_images train_labels test_images test_labels",
        "X_train Y_train X_test Y_test",
        "train_x train_y valid_x valid_y",
        "trainX trainY testX testY",
        "Xtrain ytrain Xval yval",
        "training_data training_targets validation_data validation_targets",
        "train train_labels test test_labels",
        "images labels test_images test_labels",
        "x_train y_train test_images test_labels",
    ],
)
def test_keys_may_have_any_usual_spelling(tmp_path, keys):
    train = load(tmp_path, **dict(zip(keys.split(), [grey(1, 2), [[0], [1]], grey(3), [[1]]], strict=True)))

    assert (seen(train), seen(load(tmp_path, "test")), train.warnings) == ([("0", 1), ("1", 2)], [("1", 3)], ())


def test_arrays_that_are_not_used_are_named(tmp_path):
    medmnist = {}
    for level, split in enumerate(["train", "val", "test"]):
        medmnist |= {f"{split}_images": grey(level), f"{split}_labels": [[0]]}

    (warning,) = load(tmp_path, **medmnist, classes=["a"]).warnings

    assert warning.endswith("data.npz: val_images, val_labels, classes. Names of classes go in class_names.")
    assert seen(load(tmp_path, "test")) == [("0", 2)]
    assert load(tmp_path, x_train=grey(1), y_train=[0], x_test=grey(2)).warnings[0].endswith("data.npz: x_test.")
    assert load(tmp_path, "test") is None


@pytest.mark.parametrize("keys", [("images", "labels"), ("X", "y"), ("data", "target"), ("arr_0", "arr_1")])
def test_an_unsplit_npz_is_split_by_seed_and_judged_whole(tmp_path, keys):
    train = seen(load(tmp_path, **dict(zip(keys, [grey(*range(200)), np.arange(200) % 2], strict=True))))
    test = seen(load(tmp_path, "test"))
    judged = sources.labelled(DataSettings(source="npz", path=tmp_path / "data.npz", image_size=8), tmp_path)

    assert sorted(train + test) == sorted(seen(judged)) == sorted((str(level % 2), level) for level in range(200))
    assert 25 < len(test) < 55 and not judged.warnings  # 40, with a deviation of 6.


@pytest.mark.parametrize(
    "labels",
    [
        {"y_train": ["é", "a", "é"]},
        {"y_train": np.char.encode(["é", "a", "é"], "utf-8")},
        {"y_train": [["e\u0301"], ["a "], ["é"]], "class_names": ["é", "b", "a"]},
        {"y_train": np.eye(3)[[2, 0, 2]], "class_names": ["a", "b", "é"]},
        {"y_train": [True, False, True], "class_names": ["a", "é"]},
    ],
)
def test_labels_may_be_names_or_one_hot(tmp_path, labels):
    assert seen(load(tmp_path, x_train=grey(1, 2, 3), **labels)) == [("é", 1), ("a", 2), ("é", 3)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"x_train": grey(1, 2), "y_train": [[1, 0], [1, 1]]}, "row 1 of y_train is not one-hot"),
        ({"x_train": grey(1), "y_train": ["a"], "class_names": ["b"]}, "the label 'a', which is"),
        ({"pictures": grey(1), "kinds": [0]}, "it needs x_train and y_train.* has pictures, kinds"),
        ({"x_train": np.full((1, 8, 8), 4000), "y_train": [0]}, r"Set data\.bits=12"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        load(tmp_path, **content)


def test_deep_arrays_are_scaled_by_the_set_bits(tmp_path):
    assert seen(load(tmp_path, changes={"bits": 12}, x_train=np.full((1, 8, 8), 819), y_train=[0])) == [("0", 51)]


def test_an_archive_that_inflates_a_thousandfold_is_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(npz.Archive, "read", None)

    with pytest.raises(InputError, match=r"x_train would inflate .* to 64,000,000 bytes; the limit is 500 times"):
        load(tmp_path, save=np.savez_compressed, x_train=np.zeros((64, 1000, 1000), np.uint8), y_train=[0] * 64)


def test_a_header_that_promises_a_terabyte_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "data.npz", "w") as archive:
        for key in ("x_train", "y_train"):
            with archive.open(f"{key}.npy", "w") as file:
                np.lib.format.write_array_header_1_0(
                    file, {"descr": "|u1", "fortran_order": False, "shape": (10**4,) * 3}
                )

    with pytest.raises(InputError, match="to 1,000,000,000,000 bytes"):
        load(tmp_path)


def test_sparse_drawings_in_floats_are_not_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(npz, "SMALL_BYTES", 0)
    strokes = (np.random.default_rng(0).random((200, 28, 28)) < 0.02).astype(float)  # A tenth of MNIST's ink.

    assert load(tmp_path, save=np.savez_compressed, x_train=strokes, y_train=[0] * 200).counts() == {"0": 200}


def test_images_beyond_the_memory_or_the_disk_are_refused_unread(tmp_path, monkeypatch):
    monkeypatch.setattr(resources.psutil, "virtual_memory", lambda: SimpleNamespace(available=10**9, total=10**10))
    monkeypatch.setattr(resources.shutil, "disk_usage", lambda _: SimpleNamespace(free=5 * 10**6))
    monkeypatch.setattr(npz.Archive, "read", None)
    folder = support.write_folders(tmp_path / "data", ["red"], train=2, test=0)

    # An image takes 3 × 1024² bytes, or 3.15 MB.
    with pytest.raises(InputError, match=r"1,000 images at data\.image_size=1024 need 3\.1 GB of memory, and 1\.0 GB"):
        load(tmp_path, changes={"image_size": 1024}, x_train=grey(*[0] * 1000), y_train=[0] * 1000)
    with pytest.raises(InputError, match=r"digits: 1,437 images .* need 4\.5 GB of memory"):
        sources.load(DataSettings(image_size=1024), "train", tmp_path)
    with pytest.raises(InputError, match=r"2 images at data\.image_size=1024 need 6 MB in .*cache, and 5 MB is free"):
        sources.load(DataSettings(source="folders", path=folder, image_size=1024), "train", tmp_path / "cache")


@pytest.mark.parametrize(
    "images",
    [
        np.full((2, 8, 8), 51, np.uint8),
        np.full((2, 3, 8, 8), 51, np.int64),
        np.full((2, 12, 9, 1), 0.2, np.float32),
        np.full((2, 8, 8, 3), 51.0),
    ],
)
def test_an_npz_may_have_any_common_layout(tmp_path, images):
    collection = load(tmp_path, x_train=images, y_train=[[7], [3]])

    assert (collection.pixels == np.full((2, 8, 8, 3), 51)).all()
    assert [collection.names[label] for label in collection.labels] == ["7", "3"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"y_train": [0]}, "one whole number"),
        ({"y_train": [0, 0.5]}, "one whole number"),
        ({"x_train": np.full((2, 8, 8), -1.5)}, "not within"),
        ({"x_train": np.full((2, 8, 8), np.nan)}, "not within"),
        ({"x_train": np.zeros((2, 64))}, "N×H×W"),
        ({"class_names": ["cat"]}, "class_names"),
        ({"class_names": np.array(["cat", None], dtype=object)}, "allow_pickle=False"),
    ],
)
def test_a_bad_npz_is_named_with_its_fault(tmp_path, content, message):
    with pytest.raises(InputError, match=f"data.npz.*{re.escape(message)}"):
        load(tmp_path, **{"x_train": np.zeros((2, 8, 8), np.uint8), "y_train": [0, 1]} | content)


def test_images_that_need_no_conversion_are_held_once(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(2000, 32, 32, 3), dtype=np.uint8)
    np.savez(tmp_path / "data.npz", x_train=images, y_train=np.arange(2000) % 2)
    tracemalloc.start()
    dataset = load(tmp_path, changes={"image_size": 32})
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert np.array_equal(dataset.pixels, images)
    assert peak < 1.5 * images.nbytes
