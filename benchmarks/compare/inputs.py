"""The folders that scenarios name as ``{NAME}``: digits as pictures, and stand-ins for pretrained models."""

import importlib
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.compare.cache import cached

SITES = ("east", "north", "south", "west")
TEST_IMAGES = 3


def with_inputs(word: str, out: Path) -> str:
    """Replace each ``{NAME}`` by the path of that input, which is made at first need."""
    return re.sub(r"\{(\w+)\}", lambda found: str(cached(out / "inputs" / found[1], MAKERS[found[1]])), word)


def write_sites(folder: Path, *, classes: int, images: int) -> None:
    """Write a folder for each site. One with more classes or images holds those of a smaller one too."""
    for digit, pictures in enumerate(_digits()[:classes]):
        for index, site in enumerate(SITES):
            _write_class(folder / site, digit, pictures[index :: len(SITES)][: TEST_IMAGES + images + index])


def write_domains(folder: Path) -> None:
    """Write three digits as they are, inverted and turned."""
    for digit, pictures in enumerate(_digits()[:3]):
        _write_class(folder / "plain", digit, pictures[:40])
        _write_class(folder / "inverted", digit, 255 - pictures[40:80])
        _write_class(folder / "turned", digit, pictures[80:120].transpose(0, 2, 1))


def _digits() -> list[np.ndarray]:
    from sklearn.datasets import load_digits

    digits = load_digits()
    return [(15 * digits.images[digits.target == digit]).astype(np.uint8) for digit in range(10)]


def _write_class(folder: Path, digit: int, pictures: np.ndarray) -> None:
    for index, picture in enumerate(pictures):
        path = folder / ("test" if index < TEST_IMAGES else "train") / str(digit) / f"{index:03}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture).save(path)


def _stand_in(name: str, folder: Path) -> None:
    getattr(importlib.import_module("tests.support.stand_ins"), name)(folder)


MAKERS: dict[str, Callable[[Path], None]] = {
    "sites": partial(write_sites, classes=6, images=12),
    "sites_later": partial(write_sites, classes=8, images=20),
    "domains": write_domains,
    "text_encoder": partial(_stand_in, "text_encoder"),
    "diffusion_model": partial(_stand_in, "diffusion_model"),
}
