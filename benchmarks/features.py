"""Runs of a pretrained preset that take seconds, because each picture's features are computed once and looked up.

A run gets each picture's number in place of its pixels, so that all but the backbone is the product's own path.
"""

import os
import shutil
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import can_flower
from can_flower.config import Settings
from can_flower.console import track
from can_flower.data.images import SMALLEST_INFERENCE, normalisation
from can_flower.data.pictures import read_picture
from can_flower.models.backbones import Backbone
from can_flower.models.classifier import Classifier, freeze, with_published
from can_flower.training.compute import Compute
from server_app.settings.reading import build, read_layers

TABLE = "CAN_FLOWER_FEATURES"
"""The environment variable that names the file of features, with a row for each number."""
SIDE = 8
LOOKED_UP = {"data.image_size": SIDE, "data.mean": [0, 0, 0], "data.std": [1, 1, 1], "model.name": f"{__file__}:LookUp"}

Overrides = dict[str, Any]


class LookUp(nn.Module):
    """A backbone that reads a picture's number from its first pixel. Any other picture gets some row too."""

    def forward(self, images: Tensor) -> Tensor:
        return self.layer_features(images)[0]

    def layer_features(self, images: Tensor) -> list[Tensor]:
        digits = (images[:, :, 0, 0] * 255).round().long()
        table = _table(os.environ[TABLE])
        rows = (digits[:, 0] + 2**8 * digits[:, 1] + 2**16 * digits[:, 2]) % len(table["pooled"])
        return [table["pooled"][rows], table["lower"][rows]]


class Described(NamedTuple):
    """Pictures by number, each with its part (a split or a domain) and its class, and a preset's features of them."""

    parts: np.ndarray
    classes: np.ndarray
    table: Path
    preset: str

    def run(self, overrides: Overrides, out: Path) -> dict[str, Any]:
        """Run the preset on data that ``write_npz`` or ``write_folders`` has written, and return its results."""
        os.environ[TABLE] = str(self.table)
        shutil.rmtree(out, ignore_errors=True)
        method = preset_settings(self.preset, {"privacy.epsilon": overrides.get("privacy.epsilon")}).method
        head = {f"method.{key}": method[key] for key in ("descriptor", "shrinkage")}
        quiet = {"training.threads": 1, "report.html": False}
        return can_flower.run(self.preset, LOOKED_UP | head | quiet | overrides, out=out, runtime="in-process")

    def write_split(self, path: Path) -> Path:
        """Write all the pictures as a data set, with their own split."""
        return self.write_npz(np.flatnonzero(self.parts == "train"), np.flatnonzero(self.parts == "test"), path)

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


class Source(NamedTuple):
    """Pictures, each with its part (a split or a domain) and its class."""

    parts: np.ndarray
    classes: np.ndarray
    pictures: list[Path] | list[np.ndarray]

    @classmethod
    def read(cls, path: Path) -> Self:
        """List a folder ``PART/CLASS/FILE``, or read an ``.npz`` with a split and square images."""
        if path.is_dir():
            files = sorted(path.glob("*/*/*"))
            parts, classes = (np.array([file.parents[level].name for file in files]) for level in (1, 0))
            return cls(parts, classes, files)
        with np.load(path) as archive:
            labels = [archive["y_train"], archive["y_test"]]
            parts = np.repeat(["train", "test"], list(map(len, labels)))
            return cls(parts, archive["class_names"][np.concatenate(labels)], [*archive["x_train"], *archive["x_test"]])

    @property
    def sizes(self) -> Overrides:
        """The setting that keeps an ``.npz``'s images from being scaled twice."""
        return {} if isinstance(self.pictures[0], Path) else {"data.image_size": len(self.pictures[0])}


def described(path: Path, cache_folder: Path, preset: str = "dinov2", input_size: int | None = None) -> Described:
    """Return the pictures of a ``Source``. Their features are computed unless the cache has them."""
    source = Source.read(path)
    sizes = dict.fromkeys(("model.input_size", "data.image_size"), input_size) if input_size else {}
    settings = preset_settings(preset, sizes | source.sizes)
    table = cache_folder.resolve() / f"{path.stem}-{preset}-{settings.model.input_size or 'own'}.safetensors"
    if not table.exists():
        table.parent.mkdir(parents=True, exist_ok=True)
        save_file(_features(source, settings), table)
    return Described(source.parts, source.classes, table, preset)


def model_input(source: Source, settings: Settings) -> Iterator[Tensor]:
    """Yield the pictures in batches, as a run with these settings gives them to its network."""
    scale, offset = normalisation(settings.data)
    for start in track(range(0, len(source.pictures), SMALLEST_INFERENCE), "Features"):
        batch = source.pictures[start : start + SMALLEST_INFERENCE]
        pixels = [read_picture(each, settings.data.image_size) if isinstance(each, Path) else each for each in batch]
        yield (torch.from_numpy(np.stack(pixels)) * scale + offset).permute(0, 3, 1, 2)


def numbered(numbers: np.ndarray) -> np.ndarray:
    """Return a picture for each number: that number in the first pixel, and noise so that no two look alike."""
    pictures = np.stack([np.random.default_rng(each).integers(256, size=(SIDE, SIDE, 3)) for each in numbers])
    pictures[:, 0, 0] = numbers.astype("<u4").view(np.uint8).reshape(-1, 4)[:, :3]
    return pictures.astype(np.uint8)


def preset_settings(preset: str, overrides: Overrides) -> Settings:
    return build([*read_layers(preset, None), overrides])


@cache
def _table(path: str) -> dict[str, Tensor]:
    return load_file(path)


@torch.no_grad()
def _features(source: Source, settings: Settings) -> dict[str, Tensor]:
    compute = Compute.choose(settings.training.model_copy(update={"device": "cpu", "threads": 1})).activate()
    network = cast(Backbone, freeze(Classifier.initial(with_published(settings)), compute).backbone)
    features = torch.cat([torch.cat(network.layer_features(images), dim=1) for images in model_input(source, settings)])
    return {"pooled": features[:, : network.width].contiguous(), "lower": features[:, network.width :].contiguous()}
