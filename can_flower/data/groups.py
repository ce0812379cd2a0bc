"""Groups: pictures that belong together, such as those of one patient."""

import hashlib
from collections.abc import Sequence

import numpy as np


def digests(names: Sequence[str]) -> np.ndarray | None:
    """Return a number for each image, given its group's name, or ``None`` if all names are empty.

    A group's number is positive and depends on its name alone. An image without a group gets a negative one of its own.
    """
    if not any(names):
        return None
    known = {name: _digest(name) for name in set(names) if name}
    return np.array([known.get(name, -1 - row) for row, name in enumerate(names)], dtype=np.int64)


def _digest(name: str) -> int:
    return 1 + int.from_bytes(hashlib.sha256(name.encode(errors="surrogateescape")).digest()[:8]) // 4
