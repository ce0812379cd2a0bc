"""Reading a message's envelope and request, and refusing one that is malformed, before any image is opened."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pydantic import ValidationError

from can_flower.data.resources import format_bytes, memory_limit
from can_flower.errors import RefusalError
from can_flower.messages.envelope import PROTOCOL, Envelope
from can_flower.messages.exchange import Exchange, Expected
from client_app.site.context import Site

COPIES_OF_AN_ANSWER = 3
"""A site holds its answer as tensors, as a bundle, and in the message."""


def read_envelope(fields: dict[str, Any]) -> Envelope:
    """Return the envelope, or raise ``RefusalError``."""
    if dict(fields).get("protocol") != PROTOCOL:
        raise RefusalError(f"it speaks protocol {PROTOCOL}, and the server {fields.get('protocol')}.")
    with _refusing("envelope"):
        return Envelope.model_validate(fields)


def read_request(site: Site, exchange: type[Exchange]) -> Exchange:
    """Return the request that the site has received, or raise ``RefusalError``."""
    with _refusing("request"):
        request = exchange.of(site.request, site.settings)
    if not request.fits(site.task):
        raise RefusalError(f"the server's request for {request.name!r} does not fit its own task or network.")
    size = sum(map(_largest_size, request.layout().values()))
    if COPIES_OF_AN_ANSWER * size > memory_limit():
        raise RefusalError(f"its memory cannot hold the answer of {format_bytes(size)} that the server asks for.")
    return request


@contextmanager
def _refusing(part: str) -> Iterator[None]:
    """Turn a failed validation into a refusal that names the first field at fault."""
    try:
        yield
    except ValidationError as error:
        fault = error.errors()[0]
        place = ".".join(map(str, (part, *fault["loc"])))
        raise RefusalError(
            f"the server's {place} is malformed: {fault['msg'].removeprefix('Value error, ')}."
        ) from None


def _largest_size(tensor: Expected) -> int:
    """Return the most bytes that a tensor of this layout can have."""
    sides = (side.stop - 1 if isinstance(side, range) else side for side in tensor.shape)
    return abs(math.prod(sides)) * (tensor.dtype.itemsize if tensor.dtype else 4)
