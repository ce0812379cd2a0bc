"""Image files, decoded once into a memory-mapped cache."""

import hashlib
import json
import os
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from warnings import catch_warnings

import numpy as np
from filelock import FileLock

from can_flower.console import printable, some_of, track
from can_flower.data import duplicates, groups, resources
from can_flower.data.dataset import Dataset, Files
from can_flower.data.discovery import Listing
from can_flower.data.marks import MARK, NO_MARKS, NUMBER, file_key, mark_of, places_in
from can_flower.data.pictures import TooBrightError, UnreadableError, decode, unused_bits
from can_flower.data.tasks import Cell
from can_flower.errors import InputError
from can_flower.storage.files import stamp, write_atomically
from can_flower.training.compute import available_cores

CACHE_FORMAT = 4
PARTS = (".json", ".pixels", ".marks", ".decoded")
"""A cached split's index, which is written last, its pixels, each row's mark, and whether each row is filled in."""
DECODERS = 4
"""Files that are decoded at once, at most. Each may take hundreds of MB."""

Decoded = tuple[np.ndarray, int | None]


def load(
    listing: Listing,
    size: int,
    cache: Path,
    bits: int | None = None,
    *,
    secret: bool = False,
    known: np.ndarray = NO_MARKS,
) -> Dataset:
    """Decode a split's files into ``cache``, unless it has these very files already. It holds one split at a time.

    No file that is ``secret`` may stop a run: a too bright one is clipped, and a too large one is skipped.
    A file that one of the ``known`` marks is of is decoded only when its pixels are asked for.
    """
    files = _with_known(listing, known)
    listed = [(cell, path) for cell, paths in files.items() for path in paths]
    keys = np.array([key_of_file(path) for _, path in listed], NUMBER)
    contents = json.dumps([CACHE_FORMAT, size, bits, [(cell, str(path)) for cell, path in listed]])
    key = hashlib.sha256(contents.encode() + keys.tobytes()).hexdigest()
    index_path, pixels_path, marks_path, decoded_path = (cache / f"{key}{part}" for part in PARTS)
    store = PixelStore(pixels_path, marks_path, decoded_path, size, bits, secret)
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "lock"):
        if not (index_path.exists() and store.pixels.exists()):
            for stale in [path for part in PARTS for path in cache.glob(f"*{part}")]:
                stale.unlink()
            write_atomically(index_path, json.dumps(store.fill(files, keys, known)).encode())
        index, marks = json.loads(index_path.read_bytes()), np.fromfile(store.marks, MARK)
    read = [listed[position] for position in index["read"]]
    names = {name: label for label, name in enumerate(sorted({name for _, name in files}))}
    labels = np.array([names[name] for (_, name), _ in read], dtype=np.int64)
    owners = [domain for (domain, _), _ in read]
    domains = {each: range(bisect_left(owners, each), bisect_right(owners, each)) for each, _ in files if each}
    shape = (len(labels), size, size, 3)
    pixels = np.memmap(store.pixels, np.uint8, "c", shape=shape) if len(labels) else np.empty(shape, np.uint8)
    warnings = tuple(map(printable, [*listing.warnings, *index["warnings"]]))
    notes = tuple(map(printable, [*index["skipped"], *listing.notes]))
    understood = tuple(map(printable, listing.understood))
    paths = [path for _, path in read]
    digests = groups.digests([listing.groups.get(path, "") for path in paths]) if listing.groups else None
    behind = Files(paths, marks, partial(store.complete, paths, np.fromfile(store.decoded, bool)))
    return Dataset(pixels, labels, list(names), notes, domains, warnings, digests, understood, behind)


@dataclass(frozen=True)
class PixelStore:
    """The cached pixels of one list of files. The row of a file that was passed over is a hole, and takes no space."""

    pixels: Path
    marks: Path
    decoded: Path
    size: int
    bits: int | None
    secret: bool

    def fill(self, files: duplicates.Files, keys: np.ndarray, known: np.ndarray) -> dict[str, list[int] | list[str]]:
        """Decode the files that are not known, and return the positions of those read, the skipped and warnings."""
        places = _places_among_known(keys, known).tolist()
        resources.check_disk(self.pixels.parent, places.count(-1), self.size)
        read: list[int] = []
        marks, skipped, peaks = [], [], []
        clipped: list[str] = []
        known_marks, paths = known.tolist(), [path for each in files.values() for path in each]
        new_paths = [path for path, place in zip(paths, places, strict=True) if place < 0]
        with self.pixels.open("wb") as output, _in_threads(partial(self._decode, clipped=clipped), new_paths) as jobs:
            for position, place in enumerate(track(places, "Reading pictures")):
                if place >= 0:
                    marks.append(known_marks[place])
                else:
                    try:
                        pixels, peak = next(jobs).result()
                    except InputError as error:
                        if not (self.secret or isinstance(error, UnreadableError)):
                            raise
                        skipped.append(str(error))
                        continue
                    output.seek(len(read) * pixels.size)
                    output.write(pixels.tobytes())
                    marks.append(mark_of(pixels, int(keys[position])))
                    peaks.append(peak)
                read.append(position)
            output.truncate(len(read) * 3 * self.size**2)
            output.flush()
            os.fsync(output.fileno())
        write_atomically(self.marks, np.array(marks, MARK).tobytes())
        write_atomically(self.decoded, bytes(places[position] < 0 for position in read))
        is_known = iter(place >= 0 for place in places)
        unknown = {cell: [path for path in each if not next(is_known)] for cell, each in files.items()}
        warnings = [*([] if self.bits else unused_bits(peaks)), *duplicates.under_two_classes(unknown)]
        if clipped:
            warnings.append(f"Values beyond data.bits={self.bits} are read as white, in {some_of(sorted(clipped))}.")
        return {"read": read, "skipped": skipped, "warnings": warnings}

    def complete(self, paths: Sequence[Path], filled: np.ndarray, rows: np.ndarray) -> None:
        """Decode those of the rows that are not ``filled`` in yet, here or by another process."""
        if filled[rows].all():
            return
        with FileLock(self.pixels.with_name("lock")), self.pixels.open("r+b") as output:
            filled |= np.fromfile(self.decoded, bool)
            for row in track(np.unique(rows[~filled[rows]]).tolist(), "Reading pictures"):
                pixels, _ = self._decode(paths[row], [])
                output.seek(row * pixels.size)
                output.write(pixels.tobytes())
            output.flush()
            os.fsync(output.fileno())
            filled[rows] = True
            write_atomically(self.decoded, filled.tobytes(), durable=False)

    def _decode(self, path: Path, clipped: list[str]) -> Decoded:
        """Decode a file. A secret one that has values beyond ``bits`` is added to ``clipped``."""
        try:
            return decode(path, self.size, self.bits)
        except TooBrightError:
            if not self.secret:
                raise
            clipped.append(str(path))
            return decode(path, self.size, self.bits, clip=True)


@contextmanager
def _in_threads(read: Callable[[Path], Decoded], paths: Sequence[Path]) -> Iterator[Iterator[Future[Decoded]]]:
    """Yield a job for each file, in order. The next few are under way meanwhile, since decoders release the GIL."""

    def jobs() -> Iterator[Future[Decoded]]:
        begun = deque(pool.submit(read, path) for path in paths[:DECODERS])
        for path in paths[DECODERS:]:
            begun.append(pool.submit(read, path))
            yield begun.popleft()
        yield from begun

    # Decoders that silence warnings at the same time would leave them silenced.
    with catch_warnings(action="ignore"), ThreadPoolExecutor(min(DECODERS, available_cores())) as pool:
        yield jobs()


def key_of_file(path: Path) -> int:
    """Return the ``file_key`` of a file as it is now."""
    return file_key(path.name, stamp(path))


def _places_among_known(keys: np.ndarray, known: np.ndarray) -> np.ndarray:
    """Return the place of each file's mark, or -1. A key that two files share, as without inodes, stands for none."""
    _, members, counts = np.unique(keys, return_inverse=True, return_counts=True)
    return np.where(counts[members] == 1, places_in(keys, known["file"]), -1)


def _with_known(listing: Listing, known: np.ndarray) -> dict[Cell, list[Path]]:
    """Return the split's files, with the known ones that a move has made the seeded split draw for testing."""
    if not (len(known) and listing.drawn):
        return listing.files
    files = {cell: list(paths) for cell, paths in listing.files.items()}
    is_known = np.isin([key_of_file(path) for path in listing.drawn], known["file"])
    for (path, cell), was_trained_on in zip(listing.drawn.items(), is_known, strict=True):
        if was_trained_on:
            files.setdefault(cell, []).append(path)
    return dict(sorted(files.items()))
