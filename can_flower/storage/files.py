"""Files that appear whole or not at all, and that show it if they are damaged later."""

import hashlib
import json
import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from can_flower.errors import InputError
from can_flower.messages import Bundle

BLANK = f"sha256:{'0' * 64}"


def write_atomically(path: Path, data: bytes, *, durable: bool = True) -> None:
    """Replace ``path`` by one rename. A durable write also outlives a power cut."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_of(path)
    try:
        partial.unlink(missing_ok=True)  # One that a kill left may be a hard link to a stored file.
        with partial.open("wb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        with suppress(OSError):
            partial.unlink()
        raise OSError(error.errno, error.strerror, str(path)) from None
    if durable:
        sync_folder(path.parent)


def partial_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def sync_folder(path: Path) -> None:
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def json_bytes(value: Any) -> bytes:
    return f"{json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False)}\n".encode()


def write_json(path: Path, value: Any, *, durable: bool = True) -> None:
    write_atomically(path, json_bytes(value), durable=durable)


def blank_checksum(document: Mapping[str, Any]) -> dict[str, Any]:
    """The document with a place for its file's checksum, ahead of any text of a user's."""
    return {"checksum": BLANK} | {key: value for key, value in document.items() if key != "checksum"}


def with_checksum(data: bytes) -> bytes:
    """Fill the blank with the hash of the whole file as it is now."""
    return data.replace(BLANK.encode(), f"sha256:{hashlib.sha256(data).hexdigest()}".encode(), 1)


def require_intact(data: bytes, document: Mapping[str, Any], path: Path) -> None:
    """Files of earlier releases have no checksum. One is known by its key or by its form, since either may be hit."""
    for key, value in document.items():
        claimed = key == "checksum" or re.fullmatch("sha256:[0-9a-f]{64}", value if isinstance(value, str) else "")
        if claimed and with_checksum(data.replace(ascii(value)[1:-1].encode(), BLANK.encode(), 1)) != data:
            raise InputError(f"{path} is damaged or was edited: its checksum does not fit. Restore it from a backup.")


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
