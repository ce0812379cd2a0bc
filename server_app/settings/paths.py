"""Paths as users write them. It imports no torch, since `serve` and `join` read theirs here too."""

import os
from pathlib import Path

from can_flower.errors import InputError


def absolute(text: str, directory: Path | None, what: str) -> Path:
    """Resolve a path against ``directory``. Without one, refuse a relative path."""
    path = Path(os.path.expanduser(text))  # noqa: PTH111, since Path's version raises for an unknown ~user
    if not (path.is_absolute() or directory):
        raise InputError(f"{what} must be an absolute path here, not {text!r}.")
    return ((directory or Path()) / path).resolve()


def require_text(path: str, what: str) -> None:
    """Refuse a path that is not UTF-8, since a run writes it into its files and messages."""
    if any("\ud800" <= character <= "\udfff" for character in path):
        raise InputError(f"{what}: a name in {path} is not UTF-8. Rename it.")
