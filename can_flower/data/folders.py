"""Image files, decoded once into a memory-mapped cache."""

import hashlib
import json
import os
from bisect import bisect_left, bisect_right
from pathlib import Path

import numpy as np
from filelock import FileLock

from can_flower.console import printable, some_of, track
from can_flower.data import duplicates, groups, resources
from can_flower.data.dataset import Dataset
from can_flower.data.discovery import Listing
from can_flower.data.files import stamp
from can_flower.data.pictures import TooBrightError, UnreadableError, decode, unused_bits
from can_flower.errors import InputError
from can_flower.storage.files import write_atomically

CACHE_FORMAT = 3


def load(listing: Listing, size: int, cache: Path, bits: int | None = None, *, secret: bool = False) -> Dataset:
    """Decode a split's files into ``cache``, unless it has these very files already. It holds one split at a time.

    No file that is ``secret`` may stop a run: a too bright one is clipped, and a too large one is skipped.
    """
    stamps = [(cell, str(path), stamp(path)) for cell, paths in listing.files.items() for path in paths]
    key = hashlib.sha256(json.dumps([CACHE_FORMAT, size, bits, stamps]).encode()).hexdigest()
    pixels_path, index_path = cache / f"{key}.pixels", cache / f"{key}.json"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "lock"):
        if not (index_path.exists() and pixels_path.exists()):
            for stale in [*cache.glob("*.json"), *cache.glob("*.pixels")]:
                stale.unlink()
            resources.check_disk(cache, len(stamps), size)
            write_atomically(index_path, json.dumps(_decode(listing, size, bits, pixels_path, secret)).encode())
        index = json.loads(index_path.read_bytes())
    cells = list(listing.files)
    read = [stamps[position] for position in index["read"]]
    names = {name: label for label, name in enumerate(sorted({name for _, name in cells}))}
    labels = np.array([names[name] for (_, name), _, _ in read], dtype=np.int64)
    owners = [domain for (domain, _), _, _ in read]
    domains = {each: range(bisect_left(owners, each), bisect_right(owners, each)) for each, _ in cells if each}
    shape = (len(labels), size, size, 3)
    pixels = np.memmap(pixels_path, np.uint8, "c", shape=shape) if len(labels) else np.empty(shape, np.uint8)
    warnings = tuple(map(printable, [*listing.warnings, *index["warnings"]]))
    notes = tuple(map(printable, [*index["skipped"], *listing.notes]))
    understood = tuple(map(printable, listing.understood))
    digests = groups.digests([listing.groups.get(Path(path), "") for _, path, _ in read])
    return Dataset(pixels, labels, list(names), notes, domains, warnings, digests, understood)


def _decode(
    listing: Listing, size: int, bits: int | None, target: Path, secret: bool
) -> dict[str, list[int] | list[str]]:
    """Write the pixels to ``target``, and return the positions of the files read, the skipped ones and warnings."""
    read, skipped, peaks = [], [], []
    clipped: list[str] = []
    with target.open("wb") as output:
        files = [path for paths in listing.files.values() for path in paths]
        for position, path in enumerate(track(files, "Reading pictures")):
            try:
                pixels, peak = _decode_or_clip(path, size, bits, clipped) if secret else decode(path, size, bits)
            except InputError as error:
                if not (secret or isinstance(error, UnreadableError)):
                    raise
                skipped.append(str(error))
                continue
            output.write(pixels.tobytes())
            read.append(position)
            peaks.append(peak)
        output.flush()
        os.fsync(output.fileno())
    warnings = [*([] if bits else unused_bits(peaks)), *duplicates.under_two_classes(listing.files)]
    if clipped:
        warnings.append(f"Values beyond data.bits={bits} are read as white, in {some_of(clipped)}.")
    return {"read": read, "skipped": skipped, "warnings": warnings}


def _decode_or_clip(path: Path, size: int, bits: int | None, clipped: list[str]) -> tuple[np.ndarray, int | None]:
    """Decode a file, and add it to ``clipped`` if it has values beyond ``bits``."""
    try:
        return decode(path, size, bits)
    except TooBrightError:
        clipped.append(str(path))
        return decode(path, size, bits, clip=True)
