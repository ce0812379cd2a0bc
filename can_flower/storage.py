"""Files that appear whole or not at all."""

import json
import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

from can_flower.messages import Bundle


def write_atomically(path: Path, data: bytes, *, durable: bool = True) -> None:
    """Replace ``path`` by one rename. A durable write also outlives a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(error.errno, error.strerror, str(path)) from None
    if durable:
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_json(path: Path, value: Any, *, durable: bool = True) -> None:
    text = json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False)
    write_atomically(path, f"{text}\n".encode(), durable=durable)


class BundleStore:
    """A folder of bundles, each named by the hash of its content."""

    def __init__(self, directory: Path, *, durable: bool = True) -> None:
        self.directory, self.durable = directory, durable

    def path(self, digest: str) -> Path:
        if not re.fullmatch("[0-9a-f]{64}", digest):
            raise ValueError(f"{digest!r} is not a content hash")
        return self.directory / f"{digest}.safetensors"

    def put(self, bundle: Bundle) -> str:
        if not self.path(bundle.digest).exists():
            write_atomically(self.path(bundle.digest), bundle.data, durable=self.durable)
        return bundle.digest

    def get(self, digest: str) -> Bundle | None:
        """The bundle, or ``None`` if its file is missing or damaged."""
        if not self.path(digest).exists():
            return None
        bundle = Bundle(self.path(digest).read_bytes())
        return bundle if bundle.digest == digest else None

    def keep_only(self, digests: Collection[str | None]) -> None:
        for path in self.directory.glob("*"):
            if path.stem not in digests:
                path.unlink(missing_ok=True)
