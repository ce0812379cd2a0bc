"""How a picture is known again: by its decoded pixels, and without decoding it by the file that it came from."""

import hashlib
import zlib
from collections.abc import Iterable

import numpy as np

HASH = np.dtype("S8")
NUMBER = np.dtype("<i8")
"""A hash as a number, which is quicker to look up."""
MARK = np.dtype([("picture", NUMBER), ("checksum", "<u4"), ("file", NUMBER)])
"""A picture's hash, the CRC-32 that decides whether it is held out, and its ``file_key``, or 0 if it has no file."""
NO_MARKS = np.empty(0, MARK)


def hashes_of(images: Iterable[np.ndarray]) -> np.ndarray:
    """Hash each image's decoded pixels, so that a picture is known again under another name."""
    return np.array([_hash(image.data) for image in images], HASH)


def mark_of(pixels: np.ndarray, file: int = 0) -> tuple[int, int, int]:
    """Return the ``MARK`` of a decoded picture."""
    data = pixels.tobytes()
    return _number(_hash(data)), zlib.crc32(data), file


def marks_in(records: np.ndarray) -> np.ndarray:
    """Return the marks of records that have further fields."""
    return records[list(MARK.names or ())].astype(MARK)


def file_key(name: str, stamp: tuple[int, ...] | None) -> int:
    """Return a number that stays the same when a file moves to another folder, and changes when it is written."""
    return _number(_hash(repr((name, stamp)).encode()))


def places_in(values: np.ndarray, among: np.ndarray) -> np.ndarray:
    """Return the first place of each value in ``among``, or -1 if it is not there."""
    if not len(among):
        return np.full(len(values), -1)
    order = among.argsort(kind="stable")
    places = order[np.searchsorted(among, values, sorter=order).clip(max=len(among) - 1)]
    return np.where(among[places] == values, places, -1)


def labelled(pictures: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return a number for each pair of a picture's hash and a label."""
    return pictures ^ labels.astype(NUMBER)


def _hash(data: bytes | memoryview) -> bytes:
    return hashlib.blake2b(data, digest_size=HASH.itemsize).digest()


def _number(digest: bytes) -> int:
    return int.from_bytes(digest, "little", signed=True)
