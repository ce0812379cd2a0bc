"""Files with the same bytes. Sizes rule out most pairs and a sample most of the rest, so few files are read whole."""

import hashlib
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from can_flower.console import some_of
from can_flower.data.tasks import Cell

SAMPLE_BYTES = 4096
Files = Mapping[Cell, Sequence[Path]]
Group = list[tuple[str, Path]]
"""Files, each with the class or the split that it is in."""


def under_two_classes(files: Files, *, every: bool = False) -> list[str]:
    """Warn of files that are in two classes: in one sentence, or with ``every`` in a line for each."""
    groups = _copies([(name, path) for (_, name), paths in files.items() for path in paths])
    pairs = [" = ".join(f"{path} ({name})" for name, path in _one_of_each(group).items()) for group in groups]
    title = f"Files that are under two classes, {len(pairs):,} in all"
    if not pairs:
        return []
    return [f"{title}:", *(f"  {pair}" for pair in pairs)] if every else [f"{title}: {some_of(pairs)}."]


def in_both_splits(tests: Sequence[Path], training: Sequence[Path]) -> dict[Path, Path]:
    """Map each test file that is a training file too to that one."""
    groups = _copies([*(("test", path) for path in tests), *(("train", path) for path in training)])
    return {path: group[-1][1] for group in groups for side, path in group if side == "test"}


def _one_of_each(group: Group) -> dict[str, Path]:
    return dict(sorted(dict(reversed(group)).items()))


def _copies(files: Group) -> list[Group]:
    """Find the sets of equal files that are in more than one place."""
    groups = [files] if len({place for place, _ in files}) > 1 else []
    for fingerprint in (_size, _sample, _digest):
        groups = [part for group in groups for part in _alike(group, fingerprint)]
    return sorted(groups)


def _alike(group: Group, fingerprint: Callable[[Path], Hashable]) -> Iterator[Group]:
    parts: dict[Hashable, Group] = {}
    for place, path in group:
        with suppress(OSError):  # Decoding names such a file.
            parts.setdefault(fingerprint(path), []).append((place, path))
    return (part for key, part in parts.items() if key and len({place for place, _ in part}) > 1)


def _size(path: Path) -> int:
    return path.stat().st_size


def _sample(path: Path) -> bytes:
    """Hash some bytes from the middle of a file, since headers and a picture's edges are much alike."""
    with path.open("rb", buffering=0) as file:
        file.seek(file.seek(0, 2) // 2)
        return hashlib.sha256(file.read(SAMPLE_BYTES)).digest()


def _digest(path: Path) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
