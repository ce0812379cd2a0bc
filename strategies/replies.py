"""Checking what the sites send back."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch
from flwr.app import Message
from pydantic import BaseModel, ConfigDict, PositiveInt, ValidationError
from safetensors import SafetensorError
from torch import Tensor

from can_flower.console import warn
from can_flower.errors import FederationError
from can_flower.messages import MODEL, Bundle, Payload, decode

Answer = TypeVar("Answer")

MALFORMED = (KeyError, TypeError, ValueError, SafetensorError)


class QuorumError(FederationError):
    """Too few sites gave a usable reply."""


class Report(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, strict=True)

    examples: PositiveInt
    loss: float


@dataclass(frozen=True)
class Update:
    """A site's checked reply to a round."""

    weights: dict[str, Tensor]
    examples: int
    loss: float
    payload: Payload


def check_tensors(tensors: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Raise ``ValueError`` unless these are exactly the expected tensors, and all are finite."""
    if odd := tensors.keys() ^ shapes.keys():
        raise ValueError(f"{min(odd)} is missing or not expected")
    for name, tensor in tensors.items():
        if tensor.shape != shapes[name]:
            raise ValueError(f"{name} has the shape {tuple(tensor.shape)}, not {tuple(shapes[name])}")
        if tensor.numel() and not all(math.isfinite(extreme) for extreme in torch.aminmax(tensor)):
            raise ValueError(f"{name} holds NaN or infinity")


def read_like(bundle: Bundle, like: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A bundle's tensors, which must be finite and have the names and shapes of ``like``."""
    tensors = bundle.tensors()
    check_tensors(tensors, {name: tensor.shape for name, tensor in like.items()})
    return tensors


def read_update(payload: Payload, like: Mapping[str, Tensor]) -> Update:
    weights = read_like(payload.bundles[MODEL], like)
    report = Report.model_validate(payload.values)
    return Update(weights, report.examples, report.loss, payload)


def quorum_size(share: float, invited: int) -> int:
    return max(1, math.ceil(round(share * invited, 9)))


def sift(replies: Iterable[Message], read: Callable[[Payload], Answer], needed: int) -> dict[str, Answer]:
    """The usable answers in order of site name. The others are dropped and named."""
    answers, faults = {}, []
    for reply in replies:
        if reply.has_error():
            faults.append(reply.error.reason or f"error {reply.error.code}")
            continue
        payload, receipt = decode(reply.content)
        try:
            answers[receipt["site"]] = read(payload)
        except MALFORMED as error:
            faults.append(f"{receipt['site']}: {_cause(error)}")
    if len(answers) < needed:
        lines = [f"{len(answers)} sites gave a usable reply, and the quorum is {needed}.", *sorted(faults)]
        raise QuorumError("\n  ".join(lines))
    for fault in sorted(faults):
        warn(f"Dropped the reply of {fault}")
    return dict(sorted(answers.items()))


def _cause(error: Exception) -> str:
    if isinstance(error, ValidationError):
        fault = error.errors()[0]
        return f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}"
    return f"{error} is missing" if isinstance(error, KeyError) else str(error)
