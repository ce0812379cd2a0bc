"""How a site gets the model from `serve`: it is offered the file's pieces by hash, and fetches those that it lacks."""

import hashlib
import json
from collections.abc import Iterator
from itertools import pairwise
from typing import Annotated, BinaryIO, NamedTuple, Self

from pydantic import BaseModel, Field, NonNegativeInt, ValidationError

from can_flower.errors import InputError
from can_flower.hosting.kit import OFFER, Kit
from can_flower.messages.envelope import Digest
from can_flower.storage.edition import Edition

OFFER_ROUTE, PART_ROUTE = "/can-flower/model", "/can-flower/model-part"
PART_BYTES = 2**22


class Piece(NamedTuple):
    """A tensor of a safetensors file, or its header."""

    start: NonNegativeInt
    length: NonNegativeInt
    digest: Digest


class Offer(BaseModel):
    """The newest finished model. A site keeps the offer that it took, beside the model."""

    revision: Digest
    """The SHA-256 of the model file."""
    pieces: list[Piece]
    edition: Edition

    @classmethod
    def taken_by(cls, kit: Kit) -> Self:
        """Read the offer that a site's kit has the model of."""
        path = kit.path / OFFER
        try:
            return cls.model_validate_json(path.read_bytes())
        except FileNotFoundError:
            raise InputError(f"{kit.path} has no model yet. `join` receives one when a run has finished.") from None
        except ValidationError:
            raise InputError(f"{path} is damaged. `join` fetches it again.") from None

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()


class Holding(BaseModel):
    """From a site that asks for a newer offer."""

    seen: Digest | None = None
    """The digest of the last offer that it has taken or refused."""
    revision: Digest | None = None
    """That of the model in its kit."""


class PartRequest(BaseModel):
    """From a site, for some bytes of the offered model."""

    revision: Digest
    start: Annotated[int, Field(ge=0, lt=2**48)]
    length: Annotated[int, Field(gt=0, le=PART_BYTES)]


def pieces_of(file: BinaryIO) -> Iterator[Piece]:
    """Yield a safetensors file's header and tensors, in order. A damaged header raises ``ValueError``."""
    size = file.seek(0, 2)
    file.seek(0)
    first = 8 + int.from_bytes(file.read(8), "little")
    try:
        header = json.loads(file.read(min(first, size) - 8))
        starts = {first + each["data_offsets"][0] for name, each in header.items() if name != "__metadata__"}
    except (AttributeError, LookupError, TypeError):
        raise ValueError("its header is not that of a safetensors file") from None
    file.seek(0)
    for start, end in pairwise(sorted({0, size, *(each for each in starts if 0 < each < size)})):
        yield Piece(start, end - start, hashlib.sha256(file.read(end - start)).hexdigest())
