"""Thumbnails of image files, by which near copies are found before any picture has a side."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from filelock import FileLock

from can_flower.console import track
from can_flower.data.near_copies import SIDE
from can_flower.data.pictures import decode
from can_flower.errors import InputError
from can_flower.storage.files import stamp, write_atomically


def thumbnails_of(paths: Sequence[Path], bits: int | None, cache: Path | None) -> np.ndarray:
    """Return each file's thumbnail, which is black if it cannot be read. ``cache`` keeps them for the next call."""
    if not (cache and paths):
        return _decode(paths, bits)
    key = hashlib.sha256(json.dumps([bits, [(str(path), stamp(path)) for path in paths]]).encode()).hexdigest()
    kept = cache / f"{key}.thumbnails"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "lock"):
        if not kept.exists():
            write_atomically(kept, _decode(paths, bits).tobytes())
    return np.fromfile(kept, np.uint8).reshape(-1, SIDE, SIDE, 3)


def _decode(paths: Sequence[Path], bits: int | None) -> np.ndarray:
    thumbnails = np.zeros((len(paths), SIDE, SIDE, 3), np.uint8)
    for row, path in enumerate(track(paths, "Looking for near copies")):
        with suppress(InputError):  # Decoding it in full names such a file.
            thumbnails[row] = decode(path, SIDE, bits, clip=True, rough=True)[0]
    return thumbnails
