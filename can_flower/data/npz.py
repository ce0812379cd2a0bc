"""An ``.npz`` of images and labels. Its headers are checked before any array is read, and nothing is unpickled."""

import lzma
import math
import re
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from can_flower.config import MAXIMUM_CLASSES, DataSettings, normal_name
from can_flower.console import some_of
from can_flower.data import resources, split_rules
from can_flower.data.dataset import Dataset
from can_flower.data.pictures import white_of
from can_flower.data.split_rules import SplitRequest
from can_flower.errors import InputError

MAXIMUM_INFLATION = 500
"""MNIST in 64-bit floats inflates about thirtyfold, and nothing but zeros a thousandfold."""
SMALL_BYTES = 50_000_000
ROLES = {"images": "x|images?|imgs?|data|inputs?|pixels|features", "labels": "y|labels?|targets?|lbls?"}
FAULTS = (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)


def load(path: Path, split: SplitRequest, data: DataSettings) -> Dataset | None:
    """Read one split, or return ``None`` if the file has no such split."""
    try:
        with zipfile.ZipFile(path) as archive:
            return _load(Archive(archive), path, split, data)
    except FAULTS as error:
        raise InputError(f"Cannot use {path} as an .npz of images: {error}") from None


class Archive:
    """The arrays of an ``.npz``, by key."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self.archive = archive
        self.members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}

    def measure(self, key: str) -> tuple[int, int]:
        """Return an array's length and its bytes, from its header. Refuse one that would inflate too much."""
        with self.archive.open(self.members[key]) as file:
            read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape, _, dtype = read_header(file)
        size = math.prod(shape) * dtype.itemsize
        packed = self.members[key].compress_size
        if size > max(SMALL_BYTES, MAXIMUM_INFLATION * packed):
            growth = f"{key} would inflate from {packed:,} to {size:,} bytes"
            raise ValueError(f"{growth}; the limit is {MAXIMUM_INFLATION} times. If that is right, use numpy.savez.")
        return (*shape, 1)[0], size

    def read(self, key: str) -> np.ndarray:
        with self.archive.open(self.members[key]) as file:
            return npy.read_array(file, allow_pickle=False)


def _pairs(keys: list[str]) -> dict[str, tuple[str, str]]:
    """Find the keys of the images and the labels of each kind of split, however they are spelt."""
    if sorted(keys) == ["arr_0", "arr_1"]:
        return {"": ("arr_0", "arr_1")}
    found: dict[tuple[str, str], str] = {}
    for key in sorted(keys, key=lambda key: key not in ("x_train", "y_train", "x_test", "y_test")):
        for kind, words in (split_rules.KINDS | {"": ""}).items():
            split = f"(?:{words})(?:set)?"
            for role, names in ROLES.items():
                alone = f"|{split}" if kind and role == "images" else ""
                if re.fullmatch(f"{split}({names})|({names}){split}{alone}", re.sub(r"[\W_]", "", key.lower())):
                    found.setdefault((kind, role), key)
    kinds = [kind for kind, role in found if role == "images" and (kind, "labels") in found]
    return {kind: (found[kind, "images"], found[kind, "labels"]) for kind in kinds}


def _load(archive: Archive, path: Path, split: SplitRequest, data: DataSettings) -> Dataset | None:
    keys = list(archive.members)
    pairs = _pairs(keys)
    train = pairs.get("train") or pairs.get("")
    test = pairs.get("test") or pairs.get("val")
    if not train and (split == "train" or not test):
        raise ValueError(f"it needs x_train and y_train, or images and labels, and has {some_of(keys) or 'nothing'}")
    seeded = not test and "train" not in pairs and split != "evaluation"
    chosen = test if test and split != "train" else train
    if not chosen or (split == "test" and not (test or seeded)):
        return None
    warnings = []
    unused = [key for key in keys if key not in (*(train or ()), *(test or ()), "class_names")]
    if unused and (split != "test" or not train):
        advice = " Names of classes go in class_names." if re.search("class|name", " ".join(unused).lower()) else ""
        warnings.append(f"Not used in {path}: {some_of(unused)}.{advice}")
    if split == "evaluation" and chosen == pairs.get("train"):
        warnings.append(f"{path} has no test images, so its training images are scored.")
    return replace(_read(archive, path, *chosen, split if seeded else None, data), warnings=tuple(warnings))


def _read(archive: Archive, path: Path, x: str, y: str, side: SplitRequest | None, data: DataSettings) -> Dataset:
    """Read the images ``x`` and the labels ``y``: one side of their seeded split, or all if ``side`` is ``None``."""
    sizes = {key: archive.measure(key) for key in (x, y, "class_names") if key in archive.members}
    count = sizes[x][0]
    resources.check_memory(path, count, data.image_size, sum(size for _, size in sizes.values()))
    images = _channels_last(archive.read(x), x)
    given = _as_text(archive.read("class_names")).ravel().tolist() if "class_names" in sizes else None
    labels, names = _as_labels(archive.read(y), given, count, y)
    try:
        white = 255 if images.dtype == np.uint8 else white_of(images, data.bits, 255)
    except ValueError as error:
        raise ValueError(f"{x}: {error}.") from None
    rows = np.arange(count)
    if side:
        is_test = np.zeros(count, dtype=bool)
        for own in np.split(np.argsort(labels, kind="stable"), np.bincount(labels).cumsum()[:-1]):
            is_test[own] = split_rules.seeded_tests(list(map(str, own)), data)
        rows = rows[is_test == (side == "test")]
    return Dataset.of(images, rows, labels, names, data.image_size, white)


def _channels_last(images: np.ndarray, key: str) -> np.ndarray:
    shape = "×".join(map(str, images.shape))
    if images.ndim == 3:
        images = images[..., None]
    if images.ndim == 4 and images.shape[3] not in (1, 3):
        images = images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or images.shape[3] not in (1, 3) or not images.size or images.dtype.kind not in "uifb":
        raise ValueError(f"{key} must hold grey or RGB images, as N×H×W, N×H×W×C or N×C×H×W numbers. It is {shape}")
    return images


def _as_text(names: np.ndarray) -> np.ndarray:
    return np.char.decode(names, "utf-8") if names.dtype.kind == "S" else names.astype(str)


def _as_labels(labels: np.ndarray, names: list[str] | None, count: int, key: str) -> tuple[np.ndarray, list[str]]:
    """Turn labels that are numbers, names or one-hot rows into indices, and return them with the class names."""
    if labels.dtype.kind in "US" and labels.size == count:
        texts = [normal_name(text.strip()) for text in _as_text(labels).ravel().tolist()]
        names = [normal_name(name) for name in names or sorted(set(texts) - {""})]
        numbers = {name: label for label, name in enumerate(names)}
        if absent := set(texts) - set(numbers):
            raise ValueError(f"{key} has the label {min(absent)!r}, which is empty or not in class_names")
        labels = np.array([numbers[text] for text in texts])
    if labels.ndim == 2 and len(labels) == count < labels.size and labels.dtype.kind in "uifb":
        faulty = np.flatnonzero(((labels == 1).sum(1) != 1) | ((labels != 0).sum(1) != 1))
        if len(faulty):
            raise ValueError(f"row {faulty[0]} of {key} is not one-hot. An image has one class")
        labels = labels.argmax(1)
    if labels.size != count or labels.dtype.kind not in "uifb" or (labels % 1).any() or labels.min() < 0:
        raise ValueError(f"{key} must hold one whole number from 0, or one name, for each of the {count} images")
    labels = labels.ravel().astype(np.int64)
    if names is None:
        values, labels = np.unique(labels, return_inverse=True)
        names = [str(value) for value in values]
    names = [normal_name(name) for name in names]
    if labels.max() >= len(names) or len(set(names)) < len(names):
        raise ValueError(f"class_names must have a different name for each label up to {labels.max()}")
    if len(names) > MAXIMUM_CLASSES:
        raise ValueError(f"it has {len(names):,} classes; the limit is {MAXIMUM_CLASSES:,}")
    return labels, names
