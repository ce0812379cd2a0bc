"""The one way out of a site: every reply and every failure is built here. Importing this does not import torch."""

from __future__ import annotations

import os
import traceback
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from flwr.app import Error, RecordDict

from can_flower.console import warn
from can_flower.errors import InputError, RefusalError, Shareable
from can_flower.imports import users_line
from can_flower.messages import (
    BAD_INPUT,
    LOCAL_MODEL,
    MODEL,
    SITE_FAILED,
    Payload,
    encode,
    head_and_backbone,
    size_of,
)
from client_app.guard import audit

if TYPE_CHECKING:
    from client_app.site.context import Site

NO_SUM = ("query.describe", "profile")
"""The answers, by kind or exchange, that are a site's own and still leave when sums are masked."""
NO_MODEL = (*NO_SUM, "evaluate", "query.calibrate", "moments", "usable_images", "patch_spread", "patch_clusters")
"""Those that hold no weights."""


def reply(site: Site, kind: str, payload: Payload) -> RecordDict:
    """A frozen backbone stays here, since the server has it."""
    envelope = site.envelope
    trained = envelope.round or envelope.exchange == LOCAL_MODEL
    if site.settings.model.frozen and trained and MODEL in payload.bundles:
        payload = payload | Payload(bundles={MODEL: head_and_backbone(payload.bundles[MODEL])[0]})
    if payload.values or payload.bundles:
        if envelope.masks:
            from client_app.guard.masked import masked

            payload = masked(site, kind, payload)
        else:
            _require_unmasked_allowed(site, envelope.exchange if kind == "query.exchange" else kind)
    content = encode(payload, site.receipt.model_dump())
    if path := _audit_log(site.node.model_dump()):
        sent = {"held": audit.contents(payload), "masked": bool(envelope.masks), "bytes": size_of(content)}
        audit.log(path, kind, dict(envelope), **sent, **site.disclosure)
    return content


def _require_unmasked_allowed(site: Site, answer: str) -> None:
    policy, cause = site.policy, f"the server asks for its own answer to {answer!r}, unmasked"
    if policy and not policy.individual_models and answer not in NO_MODEL:
        raise RefusalError.by_policy("individual_models", cause)
    if policy and policy.secure_sums and answer not in NO_SUM:
        raise RefusalError.by_policy("secure_sums", cause)
    if site.settings.federation.secure_sums and answer not in NO_SUM:
        raise RefusalError(f"federation.secure_sums is on, but {cause}.")


def failure(node: dict[str, Any], error: Exception, kind: str = "", envelope: dict[str, Any] | None = None) -> Error:
    """One line for the server to show. Until a node has described itself, only this tells which site it is.

    A deployed site keeps the whole cause for its own log, since that may name a file.
    """
    code, reason = BAD_INPUT if isinstance(error, InputError) else SITE_FAILED, _in_full(error)
    if not node or "partition-id" in node:
        return Error(code, reason)
    warn(f"{'Did not answer' if isinstance(error, RefusalError) else 'Failed at'} {kind or 'a message'}: {reason}")
    told = _without_details(error)
    with suppress(OSError):  # The server must hear of a full disk too.
        if path := _audit_log(node):
            outcome = {"refused" if isinstance(error, RefusalError) else "failed": told, "bytes": len(told.encode())}
            audit.log(path, kind, envelope or {}, **outcome)
    return Error(code, f"{node['name']}: {told}" if "name" in node else told)


def _audit_log(node: dict[str, Any]) -> Path | None:
    if not (place := node.get("audit") or (node.get("state") and f"{node['state']}/audit.jsonl")):
        return None
    return path if (path := Path(str(place)).expanduser()).is_absolute() else None


def _in_full(error: Exception) -> str:
    place = users_line(error)
    if isinstance(error, InputError) or (isinstance(error, OSError) and not place):
        return str(error)
    last = traceback.extract_tb(error.__traceback__)[-1]
    return f"{error!r} at {place or f'{last.filename}:{last.lineno}'}"


def _without_details(error: Exception) -> str:
    if isinstance(error, Shareable):
        return str(error)
    cause = type(error).__name__
    if isinstance(error, InputError):
        cause = "its images, its policy or its node config cannot be used"
    elif isinstance(error, OSError) and error.errno:
        cause = os.strerror(error.errno)
    return f"{cause}. The site's own log has the details."
