"""An exchange, declared once for both halves: its request, and the shapes, types and bounds of its answer."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal, NamedTuple, Self

import torch
from pydantic import BaseModel
from torch import Tensor

from can_flower.errors import Shareable
from can_flower.messages import ANSWER, Bundle, Payload, Tensors

MOST_IMAGES = 2**40
LARGEST = torch.finfo(torch.float32).max
FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class LayoutError(ValueError, Shareable):
    """A tensor is not as it was declared."""


class Expected(NamedTuple):
    """One tensor. A side of its shape may be a range, and without ``dtype`` any floating type will do."""

    shape: Sequence[int | range]
    dtype: torch.dtype | None = None
    low: float = -LARGEST
    high: float = LARGEST


Layout = dict[str, Expected]


def like(tensors: Mapping[str, Tensor]) -> Layout:
    return {name: Expected(each.shape, None if each.dtype in FLOATS else each.dtype) for name, each in tensors.items()}


def checked(tensors: Tensors, layout: Layout) -> Tensors:
    """The tensors, if they are exactly those expected. Otherwise it raises a ``ValueError``."""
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
                raise LayoutError(f"{name} holds NaN or infinity")
            if not low <= extreme <= high:
                raise LayoutError(f"{name} holds {extreme:g}, which is not between {low:g} and {high:g}")
    return tensors


class Terms(NamedTuple):
    name: str = ""
    """The learner's ``answer_<name>`` replies. A question without one is answered with each round's reply."""
    combined: Literal["sum", "mean"] | None = None
    """What the server may have of the answers. With ``None`` it needs each site's own."""
    required: bool = True
    """Whether it needs the quorum, or makes do with the answers that come."""
    with_model: bool = True
    kind: str = "query.exchange"


class Question(BaseModel):
    """A subclass declares an exchange. Its keywords are the ``Terms``, and its fields are the request."""

    terms: ClassVar[Terms]

    def __init_subclass__(cls, **terms: Any) -> None:
        cls.terms = Terms(**terms)

    def layout(self) -> Layout:
        return {}

    def check(self, answer: Tensors) -> Tensors:
        """Both halves call this: a site before its answer leaves, and the server before it counts."""
        return checked(answer, self.layout())

    def request(self) -> Payload:
        bundles = {name: value for name, value in self if isinstance(value, Bundle)}
        return Payload(self.model_dump(mode="json", exclude=set(bundles)), bundles)

    @classmethod
    def of(cls, request: Payload, **known: Any) -> Self:
        return cls.model_validate(request.values | request.bundles | known)

    def answer(self, tensors: Tensors) -> Payload:
        return Payload(bundles={ANSWER: Bundle.of(self.check(tensors))})

    def read(self, reply: Payload) -> Tensors:
        return self.check(reply.bundles[ANSWER].tensors() if reply.bundles else {})
