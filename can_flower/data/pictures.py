"""Finding image files, and reading each as the picture that a viewer shows."""

import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

from can_flower.data.augment import resize
from can_flower.errors import InputError

MAXIMUM_PIXELS = 64_000_000
FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "WEBP", "GIF", "PPM")
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".tif", ".tiff", ".bmp", ".webp", ".gif", ".ppm", ".pgm"}
UNSUPPORTED_SUFFIXES = {".heic", ".heif", ".avif", ".jxl", ".dcm", ".dng", ".cr2", ".nef"}
"""Pictures that we cannot read. They are reported, whereas other files are ignored."""


class UnreadableError(InputError):
    """A file is damaged or is no picture."""


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES or path.suffix.lower() in UNSUPPORTED_SUFFIXES


def find_pictures(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """The image files at any depth, in order of name. Links are followed, but not in circles."""
    if (real := folder.resolve()) in above:
        return
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if is_clutter(entry.name):
            continue
        path = Path(entry.path)
        if entry.is_dir():
            yield from find_pictures(path, above | {real})
        elif is_picture(path):
            yield path


def read_picture(path: Path, size: int, bits: int | None = None) -> np.ndarray:
    too_large = InputError(f"{path} has more than {MAXIMUM_PIXELS:,} pixels, the limit. Shrink or remove it.")
    try:
        with Image.open(path, formats=FORMATS) as image:
            if image.width * image.height > MAXIMUM_PIXELS:
                raise too_large
            return to_pixels(image, size, bits)
    except Image.DecompressionBombError:
        raise too_large from None
    except Image.UnidentifiedImageError:
        raise UnreadableError(f"{path}: empty, or not one of {', '.join(FORMATS)}") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise UnreadableError(f"{path}: {error}") from None


def to_pixels(image: Image.Image, size: int, bits: int | None = None) -> np.ndarray:
    """Upright 8-bit RGB at size × size. What is transparent becomes white."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these.
        levels = np.asarray(image) * (255 if image.mode == "F" else 255 / (2 ** (bits or 16) - 1))
        if not (levels.min() >= 0 and levels.max() < 255.5):
            raise ValueError("its values are neither 16-bit nor within 0..1")
        image = Image.fromarray(levels.round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return resize(torch.from_numpy(np.array(image.convert("RGB")))[None], size)[0].numpy()
