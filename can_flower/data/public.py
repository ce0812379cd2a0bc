"""Unlabelled images that anyone may see, for methods that need some."""

from pathlib import Path

import numpy as np
from PIL import Image

from can_flower.console import warn
from can_flower.data.files import find_pictures
from can_flower.data.pictures import UnreadableError, read_picture, to_pixels
from can_flower.errors import InputError


def public_images(folder: Path | None, count: int, size: int, seed: int) -> np.ndarray:
    """Read up to ``count`` of a folder's pictures at random, or without a folder cut patches from two photographs."""
    random = np.random.default_rng(seed)
    if folder is None:
        from sklearn.datasets import load_sample_images

        photographs = [Image.fromarray(pixels) for pixels in load_sample_images().images]
        return np.stack([_patch(photographs[index % len(photographs)], size, random) for index in range(count)])
    if not folder.is_dir():
        raise InputError(f"data.public: {folder} is not a folder.")
    paths = find_pictures(folder)
    images = []
    for index in random.permutation(len(paths))[:count]:
        try:
            images.append(read_picture(paths[index], size))
        except UnreadableError as error:
            warn(f"skipped {error}")
    if len(images) < 2:
        raise InputError(f"data.public: {folder} must hold at least two readable pictures.")
    return np.stack(images)


def _patch(photograph: Image.Image, size: int, random: np.random.Generator) -> np.ndarray:
    """Cut a random square, turn it by a random quarter, and put its channels in random order."""
    side = int(min(photograph.size) * random.uniform(0.1, 1))
    left, top = (int(random.integers(length - side + 1)) for length in photograph.size)
    pixels = to_pixels(photograph.crop((left, top, left + side, top + side)), size)
    return np.rot90(pixels, int(random.integers(4)))[..., random.permutation(3)]
