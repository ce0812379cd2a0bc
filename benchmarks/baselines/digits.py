"""MNIST as the folders that each protocol reads."""

from itertools import product
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

DIGITS = 10
PERMUTATIONS = 10
PERMUTED_COUNTS = (200, 50)
"""Training and test images of a digit in each task."""
SITES = 5
PAIR_COUNTS = (100, 50)
"""Training and test images of a digit at each site."""


class Split(NamedTuple):
    images: np.ndarray
    labels: np.ndarray

    def of_digit(self, digit: int, count: int, part: int = 0) -> np.ndarray:
        """Return so many images of a digit. No two parts share an image."""
        return self.images[self.labels == digit][part * count : (part + 1) * count]


class Mnist(NamedTuple):
    train: Split
    test: Split

    @classmethod
    def read(cls, path: Path, *, validation: bool) -> Self:
        """Read an .npz. With ``validation``, the last sixth of the training images stands in for the test images."""
        with np.load(path) as archive:
            images, labels = archive["x_train"], archive["y_train"]
            kept = len(labels) * 5 // 6
            test = Split(images[kept:], labels[kept:]) if validation else Split(archive["x_test"], archive["y_test"])
        return cls(Split(images[:kept], labels[:kept]), test)


def write_images(folder: Path, images: np.ndarray) -> None:
    folder.mkdir(parents=True)
    for index, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{index}.png")


def write_permuted(root: Path, mnist: Mnist, *, own_heads: bool) -> None:
    """Write domains that each have the pixels in another order. With ``own_heads``, each has its own classes."""
    for task, digit in product(range(PERMUTATIONS), range(DIGITS)):
        order = np.random.RandomState(task).permutation(mnist.train.images[0].size)
        name = f"task {task + 1} digit {digit}" if own_heads else str(digit)
        for split, images, count in zip(Mnist._fields, mnist, PERMUTED_COUNTS, strict=True):
            chosen = images.of_digit(digit, count)
            permuted = chosen.reshape(len(chosen), -1)[:, order].reshape(chosen.shape)
            write_images(root / f"task-{task + 1:02}" / split / name, permuted)


def write_pairs(root: Path, mnist: Mnist) -> None:
    """Write a folder for each site, with its own images. Its five domains have two digits each, in its own order."""
    for site in range(SITES):
        for position, digit in enumerate(np.random.RandomState(site).permutation(DIGITS)):
            task = root / f"site-{site + 1}" / f"task-{position // 2 + 1}"
            for split, images, count in zip(Mnist._fields, mnist, PAIR_COUNTS, strict=True):
                write_images(task / split / str(digit), images.of_digit(digit, count, site))
