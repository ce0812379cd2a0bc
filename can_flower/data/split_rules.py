"""Telling training images from test images: by the names that people give their splits, or else by a seeded split."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from can_flower.config import DataSettings, normal_name

Split = Literal["train", "test"]
SplitRequest = Split | Literal["evaluation"]
"""``evaluation`` asks for the test split if there is one, and else for all images."""

KINDS = {
    "train": "train|training",
    "test": "test|testing",
    "val": "val|valid|validation|validate|eval|evaluation|dev|holdout",
}
FILLER = "(?:set|data|dataset|split|images|imgs|labels|x)"
PREFERRED = ("train", r"train\.x\d*", "test", r"test\.x\d*", "val", r"val\.x\d*")
"""Folders that share one of these names are one split: ImageNet-100 comes as ``train.X1`` to ``train.X4``."""


@dataclass
class SplitFiles:
    """One split's files by class, and notes on what was passed over."""

    files: dict[str, list[Path]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def words_of(name: str) -> list[str]:
    """Split a name into lower-case words, at anything but a letter and inside camel case."""
    return re.findall(r"[^\W\d_]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower())


def kind_of(name: str) -> str:
    """Return ``train``, ``test`` or ``val`` for a name such as ``seg_train`` or ``TestSet``, and else ``""``."""
    words = words_of(name)
    kinds = [kind for kind, each in KINDS.items() if any(re.fullmatch(f"({each}){FILLER}?", word) for word in words)]
    return kinds[0] if len(kinds) == 1 else ""


def is_plain(name: str) -> bool:
    """Return whether a name can only mean a split. ``test_tube`` and ``valid`` may well be classes."""
    return bool(re.fullmatch(f"(train|training|test|testing|val|validation){FILLER}*", "".join(words_of(name))))


def rank(name: str) -> int:
    """Rank a split by its name. Of several that could serve, the one with the lowest rank does."""
    for index, pattern in enumerate(PREFERRED):
        if re.fullmatch(pattern, name.lower()):
            return index
    return len(PREFERRED) + 2 * (kind_of(name) not in ("train", "test")) + (not is_plain(name))


def seeded_tests(names: Sequence[str], data: DataSettings) -> list[bool]:
    """Mark which images of one class are test images. It is never all of them.

    An image's own name decides, so it stays on its side when others come and go.
    """
    texts = (f"{data.split_seed}/{normal_name(name)}".encode(errors="surrogateescape") for name in names)
    chosen = [int.from_bytes(hashlib.sha256(text).digest()[:4]) < data.test_share * 2**32 for text in texts]
    return [False] * len(chosen) if all(chosen) else chosen
