"""The data sources. Sites open the training split; only the evaluator opens the test split."""

from contextlib import nullcontext
from pathlib import Path

import numpy as np
from filelock import FileLock

from can_flower.config import DataSettings
from can_flower.console import printable
from can_flower.data import discovery, folders, npz, resources
from can_flower.data.dataset import Dataset
from can_flower.data.marks import NO_MARKS
from can_flower.data.split_rules import Split, SplitRequest
from can_flower.errors import InputError

Arrays = tuple[np.ndarray, np.ndarray, list[str]]


def load(
    data: DataSettings,
    split: Split,
    cache: Path,
    *,
    secret: bool = False,
    thumbnails: Path | None = None,
    known: np.ndarray = NO_MARKS,
) -> Dataset | None:
    """Load one split at ``data.image_size``, or return ``None`` if the source has no such split.

    No file of a ``secret`` folder stops the run, since that would tell of it. ``thumbnails`` is the cache of
    the other split, if the two can share the search for near copies. Files whose marks are ``known`` are decoded
    only if they are needed.
    """
    try:
        return _load(data, split, cache, thumbnails or cache, secret, known)
    except InputError as error:  # A site sends this on, and a file's name need not be valid text.
        raise InputError(printable(str(error))) from None


def labelled(data: DataSettings, cache: Path) -> Dataset:
    """Load the images to evaluate a model on: the test split if the source has one, and else all of them."""
    dataset = _load(data, "evaluation", cache, cache)
    if not (dataset and len(dataset.labels)):
        causes = [*(f"Skipped {note}" for note in dataset.notes[:1]), *dataset.warnings] if dataset else []
        raise InputError(f"{data.path} has no labelled images to score. {' '.join(causes) or discovery.ADVICE}")
    return dataset


def _load(
    data: DataSettings,
    split: SplitRequest,
    cache: Path,
    thumbnails: Path,
    secret: bool = False,
    known: np.ndarray = NO_MARKS,
) -> Dataset | None:
    if data.source == "folders":
        listing = discovery.find_split(data.path, split, data, thumbnails, secret=secret) if data.path else None
        return folders.load(listing, data.image_size, cache, data.bits, secret=secret, known=known) if listing else None
    if data.source == "npz":
        assert data.path
        return npz.load(data.path, split, data)
    side: Split = "train" if split == "train" else "test"
    images, labels, names = _digits(side) if data.source == "digits" else _cifar(data, side)
    resources.check_memory(data.source, len(images), data.image_size, 0)
    return Dataset.of(images, np.arange(len(images)), labels, names, data.image_size)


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
