"""The one way out of a site: every reply and every failure is built here. Importing this does not import torch."""

from __future__ import annotations

import traceback
from typing import TYPE_CHECKING, Any

from flwr.app import Error, RecordDict

from can_flower.errors import InputError
from can_flower.imports import users_line
from can_flower.messages import BAD_INPUT, LOCAL_MODEL, MODEL, SITE_FAILED, Payload, encode, head_and_backbone

if TYPE_CHECKING:
    from client_app.site import Site


def reply(site: Site, payload: Payload) -> RecordDict:
    """A frozen backbone stays here, since the server has it."""
    trained = site.envelope.round or site.envelope.exchange == LOCAL_MODEL
    if site.settings.model.frozen and trained and MODEL in payload.bundles:
        payload = payload | Payload(bundles={MODEL: head_and_backbone(payload.bundles[MODEL])[0]})
    return encode(payload, site.receipt.model_dump())


def failure(node: dict[str, Any], error: Exception) -> Error:
    """One line for the server to show. Until a node has described itself, only this tells which site it is."""
    reason, place = str(error), users_line(error)
    if not isinstance(error, InputError) and (place or not isinstance(error, OSError)):
        last = traceback.extract_tb(error.__traceback__)[-1]
        reason = f"{error!r} at {place or f'{last.filename}:{last.lineno}'}"
    code = BAD_INPUT if isinstance(error, InputError) else SITE_FAILED
    return Error(code, f"{node['name']}: {reason}" if "name" in node else reason)
