"""A site's record of the images that a run has learnt, so that ``extend`` learns none twice."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from can_flower.storage.files import write_atomically

HASH = np.dtype("S8")


def hashes_of(images: Iterable[np.ndarray]) -> np.ndarray:
    """Hash each image's decoded pixels, so that a picture is known again under another name."""
    return np.array([hashlib.blake2b(image.data, digest_size=HASH.itemsize).digest() for image in images], HASH)


class LearntImages:
    """The hashes of the learnt images, in a file for each task of each stage.

    The server names the stages that count, so an undone one does not. Nor do the ``uncounted`` tasks, whose answers
    were lost on their way.
    """

    def __init__(self, folder: Path, uncounted: Iterable[tuple[str, int]] = ()) -> None:
        self.folder = folder
        self._uncounted = {self._path(stage, task) for stage, task in uncounted}

    def has(self, stage: str, task: int) -> bool:
        return self._path(stage, task).exists()

    def note(self, stage: str, task: int, hashes: np.ndarray) -> None:
        write_atomically(self._path(stage, task), hashes.tobytes())

    def of_stages(self, stages: Iterable[str]) -> np.ndarray:
        files = [path for stage in stages for path in self.folder.glob(f"{stage}-*") if path not in self._uncounted]
        return np.frombuffer(b"".join(path.read_bytes() for path in files), HASH)

    def _path(self, stage: str, task: int) -> Path:
        return self.folder / f"{stage}-{task + 1}"
