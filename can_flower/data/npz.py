"""An ``.npz`` of images and labels. Its headers are checked before any array is read, and nothing is unpickled."""

import lzma
import math
import re
import zipfile
import zlib
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from can_flower.config import MAXIMUM_CLASSES, DataSettings, normal_name
from can_flower.console import some_of
from can_flower.data import groups, near_copies, resources, split_rules
from can_flower.data.dataset import Dataset
from can_flower.data.pictures import white_of
from can_flower.data.split_rules import SplitRequest
from can_flower.errors import ChoiceError, InputError

MAXIMUM_INFLATION = 500
"""MNIST in 64-bit floats inflates about thirtyfold, and nothing but zeros a thousandfold."""
SMALL_BYTES = 50_000_000
ROLES = {"images": "x|images?|imgs?|data|inputs?|pixels|features", "labels": "y|labels?|targets?|lbls?"}
BENCHMARK_SIZE, FEW_COPIES = 5000, 0.02
"""Published benchmarks come as arrays, with a few copies that their figures include. Among at least so many test
images, copies below this share stay."""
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
    group_key = _group_key(archive, train[0], data) if train else None
    if data.group not in ("auto", "none") and train and not group_key:
        raise ChoiceError(f"data.group is {data.group!r}, and {path} has no such array for {train[0]}.")
    read = partial(_read, archive, path, *chosen, group_key if chosen == train else None)
    small = data.model_copy(update={"image_size": near_copies.SIDE})
    rows, warnings, understood = None, list[str](), []
    if seeded:
        rows, warnings = _seeded_side(read(small), split, data)
    elif train and chosen == test and data.separate_copies:
        rows, warnings = _without_copies(read(small), _read(archive, path, *train, None, small))
    if split != "test" or not train:
        tests = f"about {data.test_share:.0%}, chosen by seed" if seeded and data.test_share else (test or ["none"])[0]
        understood = [f"Layout: {' and '.join(chosen)} in {path}. Test pictures: {tests}."]
        understood += [f"Groups: by the array {group_key}."] if group_key else []
    unused = [key for key in keys if key not in (*(train or ()), *(test or ()), "class_names", group_key)]
    if unused and (split != "test" or not train):
        advice = " Names of classes go in class_names." if re.search("class|name", " ".join(unused).lower()) else ""
        warnings.append(f"Not used in {path}: {some_of(unused)}.{advice}")
    if split == "evaluation" and chosen == pairs.get("train"):
        warnings.append(f"{path} has no test images, so its training images are scored.")
    return replace(read(data, rows), warnings=tuple(warnings), understood=tuple(understood))


def _group_key(archive: Archive, images: str, data: DataSettings) -> str | None:
    """Find the array with each training image's group: the one that ``data.group`` names, or a plain one."""
    keys = [key for key in archive.members if split_rules.kind_of(key) in ("", "train")]
    headings = {key: re.sub("train(ing)?", "", key.lower()) for key in keys}
    plain = [key for key in keys if groups.width_rank(headings[key]) < len(groups.KINDS) and data.group == "auto"]
    named = [key for key in keys if key == data.group] or sorted(
        plain, key=lambda key: groups.width_rank(headings[key])
    )
    return next((key for key in named if archive.measure(key)[0] == archive.measure(images)[0]), None)


def _seeded_side(whole: Dataset, side: SplitRequest, data: DataSettings) -> tuple[np.ndarray, list[str]]:
    """Return the rows of one side of the seeded split, and with the test side the warnings."""
    rows = np.arange(len(whole.labels))
    leaders = whole.leaders if data.test_share and data.separate_copies else rows
    ties = leaders if whole.groups is None else np.where(whole.groups > 0, whole.groups, leaders)
    is_test = split_rules.seeded_tests(list(map(str, ties)), whole.labels.tolist(), data)
    copies = int((leaders != rows).sum())
    warnings = [near_copies.kept_together(copies, len(rows))] if copies and side == "test" else []
    return rows[is_test == (side == "test")], warnings


def _without_copies(test: Dataset, train: Dataset) -> tuple[np.ndarray | None, list[str]]:
    """Return the rows of the test thumbnails that are no near copies of training ones, and the warnings."""
    count = len(test.labels)
    classes = [np.concatenate([rows, count + train.rows_of([cell])]) for cell, rows in test.cells.items()]
    copies = sorted(near_copies.originals(np.concatenate([test.pixels, train.pixels]), classes, count))
    if not copies:
        return None, []
    found = f"{len(copies):,} of {count:,} test pictures are copies or near copies of training pictures"
    if count >= BENCHMARK_SIZE and len(copies) < FEW_COPIES * count:
        return None, [f"{found}. So few are still scored."]
    return np.delete(np.arange(count), copies), [f"{found}, and are not scored: rows {some_of(copies)}."]


def _read(
    archive: Archive, path: Path, x: str, y: str, group: str | None, data: DataSettings, rows: np.ndarray | None = None
) -> Dataset:
    """Read the images ``x`` with the labels ``y`` and any groups: these rows, or else all."""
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
    rows = np.arange(count) if rows is None else rows
    ids = _as_text(archive.read(group)).reshape(count)[rows].tolist() if group else []
    digests = groups.digests(list(map(groups.normal_id, ids)))
    return replace(Dataset.of(images, rows, labels, names, data.image_size, white), groups=digests)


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
