"""Atomic writes, checksums, and a store of bundles by content hash."""

import errno
import hashlib
import json
import os
import re
import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from can_flower.data.resources import format_bytes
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
        figures = _space_for(path, len(data)) if error.errno == errno.ENOSPC else ""
        raise OSError(error.errno, f"{error.strerror}{figures}", str(path)) from None
    if durable:
        sync_folder(path.parent)


def _space_for(path: Path, size: int) -> str:
    return f" (the file needs {format_bytes(size)}, and {format_bytes(shutil.disk_usage(path.parent).free)} is free)"


def partial_of(path: Path) -> Path:
    """Return the temporary file that an atomic write to this path goes through."""
    return path.with_name(f".{path.name}.partial")


def sync_folder(path: Path) -> None:
    """Flush a folder's entries to disk, so that a rename in it outlives a power cut."""
    folder = os.open(path, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def file_digest(path: Path) -> str:
    """Return a file's SHA-256, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stamp(path: Path) -> tuple[int, int, int] | None:
    """Return a file's size, time of change and inode, or ``None`` if it is not there."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_size, status.st_mtime_ns, status.st_ino


def json_bytes(value: Any) -> bytes:
    """Encode a value as indented JSON in UTF-8. NaN and infinity are refused."""
    return f"{json.dumps(value, indent=1, ensure_ascii=False, allow_nan=False)}\n".encode()


def write_json(path: Path, value: Any, *, durable: bool = True) -> None:
    """Write a value as JSON, atomically."""
    write_atomically(path, json_bytes(value), durable=durable)


def blank_checksum(document: Mapping[str, Any]) -> dict[str, Any]:
    """Return the document with a blank checksum as its first key, ahead of any text of a user's."""
    return {"checksum": BLANK} | {key: value for key, value in document.items() if key != "checksum"}


def with_checksum(data: bytes) -> bytes:
    """Replace the blank checksum in a file's bytes by the hash of those bytes."""
    return data.replace(BLANK.encode(), f"sha256:{hashlib.sha256(data).hexdigest()}".encode(), 1)


def require_intact(data: bytes, document: Mapping[str, Any], path: Path | str) -> None:
    """Raise ``InputError`` if a file's checksum does not fit its bytes. Files of early releases have none, and pass.

    The checksum is found by its key or by its form, since damage may hit either.
    """
    for key, value in document.items():
        claimed = key == "checksum" or re.fullmatch("sha256:[0-9a-f]{64}", value if isinstance(value, str) else "")
        if not claimed:
            continue
        blanked = data.replace(ascii(value)[1:-1].encode(), BLANK.encode(), 1)
        if with_checksum(blanked) != data:
            raise InputError(f"{path} is damaged or was edited: its checksum does not fit. Restore it from a backup.")


class BundleStore:
    """A folder of bundles, each named by the hash of its content."""

    def __init__(self, directory: Path, *, durable: bool = True) -> None:
        self.directory = directory
        self.durable = durable

    def path(self, digest: str) -> Path:
        if not re.fullmatch("[0-9a-f]{64}", digest):
            raise ValueError(f"{digest!r} is not a content hash")
        return self.directory / f"{digest}.safetensors"

    def put(self, bundle: Bundle) -> str:
        """Store a bundle unless it is there already, and return its hash."""
        if not self.path(bundle.digest).exists():
            write_atomically(self.path(bundle.digest), bundle.data, durable=self.durable)
        return bundle.digest

    def get(self, digest: str) -> Bundle | None:
        """Return the bundle, or ``None`` if its file is missing or damaged."""
        if not self.path(digest).exists():
            return None
        bundle = Bundle(self.path(digest).read_bytes())
        return bundle if bundle.digest == digest else None

    def keep_only(self, digests: Collection[str | None]) -> None:
        """Delete every file but the bundles with these hashes."""
        for path in self.directory.glob("*"):
            if path.stem not in digests:
                path.unlink(missing_ok=True)
