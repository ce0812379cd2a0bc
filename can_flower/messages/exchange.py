"""``Exchange``: a kind of message, declared once for the server and the sites."""

import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from enum import IntEnum
from typing import Any, ClassVar, Literal, NamedTuple, Self, TypeVar

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from can_flower.config import Settings
from can_flower.data.tasks import Task
from can_flower.errors import LayoutError, NotFiniteError
from can_flower.messages import ANSWER, LARGEST, Bundle, Payload, Tensors

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
QUERY = "query.exchange"
"""Flower's message type for every exchange that has none of its own."""

Combine = Literal["sum", "mean"] | None
Handler = TypeVar("Handler", bound=Callable[..., Any])


class Reveals(IntEnum):
    """What an answer shows of a site's images, from least to most."""

    NOTHING = 0
    SCORES = 1
    FEATURE_SUMS = 2
    WEIGHTS = 3
    IMAGE_LIKENESS = 4


class Expected(NamedTuple):
    """The shape, type and bounds of one tensor. A side may be a range. Without ``dtype`` any floating type will do."""

    shape: Sequence[int | range]
    dtype: torch.dtype | None = None
    low: float = -LARGEST
    high: float = LARGEST


Layout = dict[str, Expected]


class Exchange(BaseModel):
    """A request to the sites, and the form of their answers. A subclass's fields are the request.

    Each side reads the class variables from its own copy of the class, and never from a message.
    """

    model_config = ConfigDict(populate_by_name=True)

    name: ClassVar[str]
    combine: ClassVar[Combine]
    """What the server needs of the answers. With ``None`` it needs each site's own."""
    reveals: ClassVar[Reveals]
    required: ClassVar[bool] = True
    """Whether the server needs a quorum of answers, or makes do with those that come."""
    with_model: ClassVar[bool] = True
    """Whether the global model travels with the request."""
    teaches: ClassVar[bool] = False
    """Whether a site enters the task's images in its ledger when it answers. Sums without noise enter their own."""
    is_stocktaking: ClassVar[bool] = False
    """Whether it only counts images as they are just now, so that a later command may ask it among other sites."""
    kind: ClassVar[str] = QUERY

    @classmethod
    def needed_by(cls, settings: Settings) -> str | None:
        """Return the setting that makes a run use this exchange, or ``None`` if the run does not."""
        return f"method.name={settings.method['name']}"

    def fits(self, task: Task) -> bool:
        """Return whether the request's fields agree with each other and with the task. A site refuses it otherwise."""
        return True

    def layout(self) -> Layout:
        """Return the tensors that an answer must have."""
        return {}

    def sensitivity(self) -> Mapping[str, float] | None:
        """Return how far one image can move each tensor of the answer, or ``None`` if noise cannot cover it."""
        return None

    def check(self, answer: Tensors) -> Tensors:
        """Return the answer, or raise ``ValueError``. A site calls this before it leaves, and the server again."""
        return checked(answer, self.layout())

    # How it travels.

    @classmethod
    def label(cls) -> str:
        """Return the name that tells it from other exchanges of its ``kind``, in envelopes, seeds and audit logs."""
        return cls.name if cls.kind == QUERY else ""

    def request(self) -> Payload:
        """Encode the request, on the server."""
        fields = type(self).model_fields
        bundles = {name: value for name, value in self if isinstance(value, Bundle)}
        values = self.model_dump(mode="json", exclude=set(bundles), by_alias=True)
        return Payload(values, {fields[name].alias or name: bundle for name, bundle in bundles.items()})

    def digest(self) -> str:
        """Return a hash of the whole request."""
        request = self.request()
        fields = [self.name, request.values, {name: bundle.digest for name, bundle in request.bundles.items()}]
        return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).hexdigest()

    @classmethod
    def of(cls, request: Payload, settings: Settings) -> Self:
        """Decode the request, at a site. A field named ``settings`` gets the site's own."""
        return cls.model_validate(request.values | request.bundles | {"settings": settings})

    def reply(self, answer: Any) -> Payload:
        """Check and encode what a site's handler has returned."""
        tensors = self.check(answer or {})
        return Payload(bundles={ANSWER: Bundle.of(tensors)} if tensors else {})

    def read(self, reply: Payload) -> Any:
        """Decode and check a site's reply, on the server."""
        return self.check(reply.bundles[ANSWER].tensors() if reply.bundles else {})

    # How it is added up under masks.

    def censuses(self) -> Sequence["Exchange"]:
        """Return the censuses that the sites must take among themselves before they can answer, in order."""
        return []

    def subject(self) -> str | None:
        """Return what a site's images are summed for, if sums for the same over other sites could be subtracted.

        With ``None``, only the sums of the very same request could.
        """
        return None

    def summed_layouts(self) -> dict[str, Layout]:
        """Return the layout of each part of a reply that is summed."""
        return {ANSWER: self.layout()}

    def summands(self, reply: Payload) -> dict[str, tuple[Tensors, int]]:
        """Return those parts of a site's reply, each with its weight in the sum."""
        return {ANSWER: (reply.bundles[ANSWER].tensors(), 1)}

    def read_sum(self, total: Callable[[str, int], Tensors], sites: int) -> Any:
        """Return the answer of so many sites together. ``total(part, divisor)`` gives a part of their sum."""
        return total(ANSWER, sites if self.combine == "mean" else 1)


def answers(exchange: type[Exchange]) -> Callable[[Handler], Handler]:
    """Mark a function, or a learner's method, as the one that answers this exchange and its subclasses."""

    def mark(handler: Handler) -> Handler:
        handler.exchange = exchange  # type: ignore[attr-defined]
        return handler

    return mark


def handler_name(exchange: type[Exchange], namespace: Mapping[str, Any]) -> str | None:
    """Return the name of what ``answers`` has marked for the exchange, or else for its nearest base."""
    names = {getattr(handler, "exchange", None): name for name, handler in namespace.items()}
    return next((names[kind] for kind in exchange.__mro__ if kind in names), None)


def like(tensors: Mapping[str, Tensor]) -> Layout:
    """Return the layout of these tensors, in which one floating type may stand for another."""
    return {name: Expected(each.shape, None if each.dtype in FLOATS else each.dtype) for name, each in tensors.items()}


def layout_of_a_sum(layout: Layout, sites: int) -> Layout:
    """Return what so many answers add up to, if each has this layout."""
    summed = {}
    for name, (shape, dtype, low, high) in layout.items():
        whole = dtype is not None and not dtype.is_floating_point
        summed[name] = Expected(shape, torch.int64 if whole else dtype, sites * low, sites * high)
    return summed


def checked(tensors: Tensors, layout: Layout) -> Tensors:
    """Return the tensors if they are exactly those of the layout, and otherwise raise ``LayoutError``."""
    if odd := tensors.keys() ^ layout.keys():
        raise LayoutError(f"{min(odd)} is missing or not expected")
    for name, tensor in tensors.items():
        shape, dtype, low, high = layout[name]
        sides = [side if isinstance(side, range) else [side] for side in shape]
        if tensor.ndim != len(sides) or any(size not in side for size, side in zip(tensor.shape, sides, strict=True)):
            raise LayoutError(f"{name} has the shape {tuple(tensor.shape)}, not {tuple(shape)}")
        if tensor.dtype not in ([dtype] if dtype else FLOATS):
            raise LayoutError(f"{name} has the type {tensor.dtype}, not {dtype or 'a floating one'}")
        for extreme in [each.item() for each in tensor.detach().aminmax()] if tensor.numel() else []:
            if not math.isfinite(extreme):
                raise NotFiniteError(f"{name} holds NaN or infinity")
            if not low <= extreme <= high:
                raise LayoutError(f"{name} holds {extreme:g}, which is not between {low:g} and {high:g}")
    return tensors
