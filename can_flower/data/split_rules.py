"""Telling training images from test images: by the names that people give their splits, or else by a seeded split."""

import hashlib
import re
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Literal

import numpy as np

from can_flower.config import DataSettings, normal_name
from can_flower.data import groups

Split = Literal["train", "test"]
SplitRequest = Split | Literal["evaluation"]
"""``evaluation`` asks for the test split if there is one, and else for all images."""

KINDS = {
    "train": "train|training|trainval",
    "test": "test|testing",
    "val": "val|valid|validation|validate|eval|evaluation|dev|holdout",
}
FILLER = "(?:set|data|dataset|split|images|imgs|labels|list|files|x)"
PREFERRED = ("train", r"train\.x\d*", "test", r"test\.x\d*", "val", r"val\.x\d*")
"""Folders that share one of these names are one split: ImageNet-100 comes as ``train.X1`` to ``train.X4``."""
MOST_TRIED = 100


def words_of(name: str) -> list[str]:
    """Split a name into lower-case words, at anything but a letter and inside camel case."""
    return re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())


@lru_cache(maxsize=2**15)
def kind_of(name: str) -> str:
    """Return ``train``, ``test`` or ``val`` for a name such as ``seg_train`` or ``TestSet``, and else ``""``."""
    words = words_of(name)
    kinds = [kind for kind, each in KINDS.items() if any(re.fullmatch(f"({each}){FILLER}?", word) for word in words)]
    return kinds[0] if len(kinds) == 1 or kinds == ["train", "val"] else ""


def is_plain(name: str) -> bool:
    """Return whether a name can only mean a split. ``test_tube`` and ``valid`` may well be classes."""
    return bool(re.fullmatch(f"(train|training|test|testing|val|validation){FILLER}*", "".join(words_of(name))))


def rank(name: str) -> int:
    """Rank a split by its name. Of several that could serve, the one with the lowest rank does."""
    for index, pattern in enumerate(PREFERRED):
        if re.fullmatch(pattern, name.lower()):
            return index
    return len(PREFERRED) + 2 * (kind_of(name) not in ("train", "test")) + (not is_plain(name))


def seeded_tests(ties: Sequence[str], cells: Sequence[Hashable], data: DataSettings) -> np.ndarray:
    """Mark the test images. It is never all of a cell.

    An image's tie is its own name, or one that it shares with those that must be on its side. That alone decides, so
    it stays there when others come and go. Only if shared ties leave no test image does the next one serve.
    """
    draws = {tie: _draw(tie, data.split_seed) for tie in ties}
    numbers, cell_numbers = _numbered(ties), _numbered(cells)
    chosen = np.array([draws[tie] < data.test_share * 2**32 for tie in ties], dtype=bool)
    chosen = groups.sparing_classes(chosen, cell_numbers, numbers)
    if data.test_share and len(draws) < len(ties) and not chosen.any():
        for number in np.argsort(list(draws.values()), kind="stable")[:MOST_TRIED]:
            if (chosen := groups.sparing_classes(numbers == number, cell_numbers, numbers)).any():
                break
    return chosen


def _draw(tie: str, seed: int) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed}/{normal_name(tie)}".encode(errors="surrogateescape")).digest()[:4])


def _numbered(values: Sequence[Hashable]) -> np.ndarray:
    """Number the distinct values in order of first appearance."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in values], dtype=np.int64)
