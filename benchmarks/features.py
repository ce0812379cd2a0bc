"""Runs of the preset ``dinov2`` that take seconds, because each picture's features are computed once and looked up.

A run gets each picture's number in place of its pixels, so that all but the backbone is the product's own path.
"""

import os
import shutil
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

import can_flower
from can_flower.console import track
from can_flower.data.images import normalisation
from can_flower.models.classifier import Classifier, with_published
from server_app.settings.reading import load_settings

INPUT_SIZE = 112
BATCH_SIZE = 32
TABLE = "CAN_FLOWER_FEATURES"
"""The environment variable that names the file of features, with a row for each number."""
SIDE = 8
LOOKED_UP = {"data.image_size": SIDE, "data.mean": [0, 0, 0], "data.std": [1, 1, 1], "model.name": f"{__file__}:LookUp"}


class LookUp(nn.Module):
    """A backbone that reads a picture's number from its colour. Any other picture gets some row too."""

    def forward(self, images: Tensor) -> Tensor:
        digits = (images[:, :, 0, 0] * 255).round().long()
        table = _table(os.environ[TABLE])
        return table[(digits[:, 0] + 2**8 * digits[:, 1] + 2**16 * digits[:, 2]) % len(table)]


class Described(NamedTuple):
    """The pictures of a folder ``PART/CLASS/FILE``, where a part is a split or a domain."""

    parts: np.ndarray
    classes: np.ndarray
    table: Path

    def run(self, overrides: dict[str, Any], out: Path) -> dict[str, Any]:
        """Run the preset on data that ``write_npz`` or ``write_folders`` has written, and return its results."""
        os.environ[TABLE] = str(self.table)
        shutil.rmtree(out, ignore_errors=True)
        quiet = {"training.threads": 1, "report.html": False}
        return can_flower.run("dinov2", LOOKED_UP | quiet | overrides, out=out, runtime="in-process")

    def write_npz(self, train: np.ndarray, test: np.ndarray, path: Path) -> Path:
        """Write the pictures with these numbers as a data set."""
        names = np.unique(self.classes[train])
        content: dict[str, Any] = {"class_names": names}
        for split, numbers in (("train", train), ("test", test)):
            content[f"x_{split}"] = numbered(numbers)
            content[f"y_{split}"] = np.searchsorted(names, self.classes[numbers])
        np.savez(path, allow_pickle=False, **content)
        return path

    def write_folders(self, numbers: np.ndarray, folder: Path) -> None:
        """Write the pictures with these numbers into a folder for each class."""
        for number, pixels in zip(numbers, numbered(numbers), strict=True):
            (folder / self.classes[number]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(pixels).save(folder / self.classes[number] / f"{number}.png")


def described(folder: Path, cache_folder: Path) -> Described:
    """Return the folder's pictures. Their features are computed unless the cache has them."""
    files = sorted(folder.glob("*/*/*"))
    table = cache_folder.resolve() / f"{folder.name}-{INPUT_SIZE}.npy"
    if not table.exists():
        table.parent.mkdir(parents=True, exist_ok=True)
        np.save(table, _features(folder, files))
    parts = np.array([file.parent.parent.name for file in files])
    return Described(parts, np.array([file.parent.name for file in files]), table)


def numbered(numbers: np.ndarray) -> np.ndarray:
    """Return a picture for each number, which has that number as its colour."""
    colours = numbers.astype("<u4").view(np.uint8).reshape(-1, 1, 1, 4)[..., :3]
    return np.tile(colours, (1, SIDE, SIDE, 1))


@cache
def _table(path: str) -> Tensor:
    return torch.from_numpy(np.load(path))


@torch.no_grad()
def _features(folder: Path, files: list[Path]) -> np.ndarray:
    overrides = [f"data.path={folder}", f"data.image_size={INPUT_SIZE}", f"model.input_size={INPUT_SIZE}"]
    settings = with_published(load_settings("dinov2", overrides, Path.cwd()))
    network = Classifier.initial(settings).eval().backbone
    scale, offset = normalisation(settings.data)
    features = []
    for start in track(range(0, len(files), BATCH_SIZE), f"Features of {folder.name}"):
        pixels = torch.from_numpy(np.stack([_square(file, INPUT_SIZE) for file in files[start : start + BATCH_SIZE]]))
        with torch.autocast("cpu", torch.bfloat16):
            features.append(network((pixels * scale + offset).permute(0, 3, 1, 2)).float().clone())
    return torch.cat(features).numpy()


def _square(file: Path, size: int) -> np.ndarray:
    """Return the pixels of a picture's central square."""
    with Image.open(file) as picture:
        return np.asarray(ImageOps.fit(picture.convert("RGB"), (size, size)))
