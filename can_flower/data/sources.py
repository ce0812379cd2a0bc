"""The data sources. Sites open the training split; only the evaluator opens the test split."""

import zipfile
import zlib
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Literal

import numpy as np
import torch
from filelock import FileLock

from can_flower.config import MAXIMUM_CLASSES, DataSettings, normal_name
from can_flower.data import folders, layouts
from can_flower.data.augment import resize
from can_flower.data.collection import Collection
from can_flower.errors import InputError

Split = Literal["train", "test"]
Arrays = tuple[np.ndarray, np.ndarray, list[str]]


def load(data: DataSettings, split: Split, cache: Path) -> Collection | None:
    """One split at ``data.image_size``, or ``None`` if the source has no such split."""
    if data.source == "folders":
        listing = layouts.find_split(data.path, split, data) if data.path else None
        return folders.load(listing, data.image_size, cache, data.bits) if listing else None
    if data.source == "digits":
        arrays: Arrays | None = _digits(split)
    else:
        assert data.path
        arrays = _npz(data.path, split) if data.source == "npz" else _cifar(data, split)
    if arrays is None:
        return None
    images, labels, names = arrays
    pixels = resize(torch.from_numpy(images), data.image_size).expand(-1, -1, -1, 3).contiguous()
    return Collection(pixels.numpy(), labels.astype(np.int64), names)


def labelled(data: DataSettings, cache: Path) -> Collection:
    """The images to judge a model on: the test split if the source has one of its own, and else all of them."""
    whole = data.model_copy(update={"test_share": 0})
    if (test := load(whole, "test", cache)) and len(test.labels):
        return test
    rest = load(whole, "train", cache)
    if not (rest and len(rest.labels)):
        raise InputError(f"{data.path} has no labelled images. They go in a folder for each class.")
    if data.path and data.source == "folders" and not layouts.has_training_split(data.path):
        return rest
    warning = f"{data.path} has no test images, so its training images are scored."
    return replace(rest, warnings=(*rest.warnings, warning))


def _digits(split: Split) -> Arrays:
    """scikit-learn's 1,797 digits; every fifth is a test image."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    chosen = (np.arange(len(digits.target)) % 5 == 0) == (split == "test")
    images = (digits.images[chosen, :, :, None] * 255 / 16).round().astype(np.uint8)
    return images, digits.target[chosen], [str(digit) for digit in range(10)]


def _cifar(data: DataSettings, split: Split) -> Arrays:
    from torchvision import datasets

    reader = datasets.CIFAR10 if data.source == "cifar10" else datasets.CIFAR100
    try:
        # torchvision opens these files only if their checksums are the published ones.
        with FileLock(f"{data.path}/.download.lock") if data.download else nullcontext():  # A sweep starts several.
            dataset = reader(data.path, train=split == "train", download=data.download)
    except (RuntimeError, OSError) as error:
        advice = f"The download failed: {error}" if data.download else "To fetch it, add data.download=true."
        raise InputError(f"{data.path} does not hold {data.source} as torchvision stores it. {advice}") from None
    return dataset.data, np.array(dataset.targets), dataset.classes


def _npz(path: Path, split: Split) -> Arrays | None:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            if split == "test" and not {"x_test", "y_test"} & set(archive):
                return None
            if absent := [key for key in (f"x_{split}", f"y_{split}") if key not in archive]:
                raise ValueError(f"it has no {absent[0]}, only {', '.join(archive)}")
            images = _as_pixels(archive[f"x_{split}"], f"x_{split}")
            labels = archive[f"y_{split}"]
            names = archive["class_names"].astype(str).ravel().tolist() if "class_names" in archive else None
        return images, *_as_labels(labels, names, len(images), f"y_{split}")
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"Cannot use {path} as an .npz of images: {error}") from None


def _as_pixels(images: np.ndarray, key: str) -> np.ndarray:
    if images.ndim == 3:
        images = images[..., None]
    if images.ndim == 4 and images.shape[3] not in (1, 3):
        images = images.transpose(0, 2, 3, 1)
    if images.ndim != 4 or images.shape[3] not in (1, 3) or not images.size or images.dtype.kind not in "uif":
        raise ValueError(f"{key} must hold grey or RGB images, as N×H×W, N×H×W×C or N×C×H×W numbers")
    if images.dtype != np.uint8:
        if not (images.min() >= 0 and images.max() <= 255):
            raise ValueError(f"{key} runs from {images.min()} to {images.max()}, not within 0..255 or 0..1")
        images = (images * 255 if images.dtype.kind == "f" and images.max() <= 1 else images).round()
    return np.ascontiguousarray(images, dtype=np.uint8)


def _as_labels(labels: np.ndarray, names: list[str] | None, count: int, key: str) -> tuple[np.ndarray, list[str]]:
    if labels.size != count or labels.dtype.kind not in "uif" or (labels % 1).any() or labels.min() < 0:
        raise ValueError(f"{key} must hold one whole number from 0 for each of the {count} images")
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
