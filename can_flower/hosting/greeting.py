"""What a site and the server tell each other before the site's SuperNode starts."""

import hashlib
import json
from importlib.metadata import version
from typing import Annotated

from pydantic import BaseModel, Field

from can_flower.config import Settings
from can_flower.messages.envelope import PROTOCOL, Envelope, Receipt

ROUTE = "/can-flower/greeting"


def release() -> str:
    """Return the version, and a checksum of the protocol and of the fields that every message has.

    A method's exchanges are compared later, with each message, so that `serve` needs no torch.
    """
    declared = [PROTOCOL, Settings.dotted_keys(), *(list(each.model_fields) for each in (Envelope, Receipt))]
    checksum = hashlib.sha256(json.dumps(declared).encode()).hexdigest()
    return f"{version('can-flower')} ({checksum[:8]})"


class Greeting(BaseModel):
    """From one `join`, which has run for ``age`` seconds."""

    instance: Annotated[str, Field(max_length=32)]
    age: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    release: Annotated[str, Field(max_length=100)]


class Welcome(BaseModel):
    release: str
    site: str
    """The name under which the key is registered."""
    ahead: float
    """By how many seconds the site's clock is ahead of the server's."""
    replaced: bool
    """Whether a later `join` is online with the same key."""
