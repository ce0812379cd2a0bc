"""The one way out of a site: every reply and every failure is built and logged here. It imports no torch."""

from __future__ import annotations

import errno
import json
import traceback
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flwr.app import Error, RecordDict

from can_flower.console import now, warn
from can_flower.errors import OUT_OF_MEMORY, InputError, LayoutError, NotFiniteError, RefusalError
from can_flower.imports import users_line
from can_flower.messages import (
    BAD_INPUT,
    NOT_FINITE,
    SEALED,
    SITE_FAILED,
    Payload,
    encode,
    size_of,
)

if TYPE_CHECKING:
    from client_app.site.context import Site

CODES = {InputError: BAD_INPUT, NotFiniteError: NOT_FINITE}
CAUSES = {
    NotFiniteError: "its answer holds NaN or infinity",
    LayoutError: "its answer is not as the exchange declares",
    InputError: "its images, its policy or its node config cannot be used",
    MemoryError: "it is out of memory",
    ConnectionError: "its worker is not running",
    OSError: "it cannot read or write its files",
    Exception: "it has failed",
}
"""All that a deployed site tells the server of a failure, besides a full disk. The first that applies counts."""
FULL_DISK = "its disk is full"


def reply(site: Site, kind: str, payload: Payload) -> RecordDict:
    """Return the content of a reply, once the audit log has it."""
    content = encode(payload, site.receipt.model_dump())
    if path := _audit_log(site.node.model_dump()):
        sizes = {name: f"{len(bundle.data)} bytes of tensors" for name, bundle in payload.bundles.items()}
        sent = {"held": payload.values | sizes, "masked": SEALED in payload.bundles, "bytes": size_of(content)}
        _log(path, kind, dict(site.envelope), **sent, **site.disclosure)
    return content


def failure(node: dict[str, Any], error: Exception, kind: str = "", envelope: dict[str, Any] | None = None) -> Error:
    """Return one line for the server to show. Until a node has described itself, only this tells which site it is.

    A deployed site keeps the whole cause for its own log, since that may name a file or a value of its images.
    """
    code = next((code for cause, code in CODES.items() if isinstance(error, cause)), SITE_FAILED)
    reason = _in_full(error)
    if not node or "partition-id" in node:
        return Error(code, reason)
    warn(f"{'Did not answer' if isinstance(error, RefusalError) else 'Failed at'} {kind or 'a message'}: {reason}")
    told = _without_details(error)
    with suppress(OSError):  # The server must hear of a full disk too.
        if path := _audit_log(node):
            outcome = {"refused" if isinstance(error, RefusalError) else "failed": told, "bytes": len(told.encode())}
            _log(path, kind, envelope or {}, **outcome)
    return Error(code, f"{node['name']}: {told}" if "name" in node else told)


def log_event(path: Path | None, kind: str, **details: int | str) -> None:
    """Add a line for an operator's instruction or a delivered model, if the site has an audit log."""
    if path:
        _append(path, {"kind": kind} | details)


def _log(path: Path, kind: str, envelope: dict[str, Any], **outcome: Any) -> None:
    """Add a line to the audit log. The envelope is as it came, since one that is malformed is logged too."""
    history = envelope.get("history")
    place = {"task": len(history) if isinstance(history, list) else None}
    place |= {key: envelope[key] for key in ("round", "exchange") if envelope.get(key)}
    _append(path, {"run": envelope.get("run"), "kind": kind} | place | outcome)


def _append(path: Path, line: dict[str, Any]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.write(f"{json.dumps({'time': now()} | line)}\n")


def _audit_log(node: dict[str, Any]) -> Path | None:
    if not (place := node.get("audit") or (node.get("state") and f"{node['state']}/audit.jsonl")):
        return None
    return path if (path := Path(str(place)).expanduser()).is_absolute() else None


def _in_full(error: Exception) -> str:
    place = users_line(error)
    if isinstance(error, InputError) or (isinstance(error, OSError) and not place):
        return str(error)
    last = traceback.extract_tb(error.__traceback__)[-1]
    cause = str(error) if isinstance(error, LayoutError) else repr(error)
    return f"{cause} at {place or f'{last.filename}:{last.lineno}'}"


def _without_details(error: Exception) -> str:
    if isinstance(error, RefusalError):
        return str(error)
    if isinstance(error, RuntimeError) and OUT_OF_MEMORY.search(repr(error)):  # As torch reports it.
        error = MemoryError()
    cause = next(text for kind, text in CAUSES.items() if isinstance(error, kind))
    is_full = isinstance(error, OSError) and error.errno == errno.ENOSPC
    return f"{FULL_DISK if is_full else cause}. The site's own log has the details."
