"""Bringing an answer within its bounds. A refusal would tell the server of the values that exceed them."""

import torch
from torch import Tensor

from can_flower.console import warn
from can_flower.messages import Tensors
from can_flower.messages.exchange import Exchange, Expected, Reveals
from can_flower.training.transfers import on_host


def clipped(request: Exchange, answer: Tensors) -> Tensors:
    """Return the answer with each number within the layout's bounds, and zero for NaN.

    Weights stay as they are, so that the server can tell when training has diverged.
    """
    if request.reveals >= Reveals.WEIGHTS:
        return answer
    answer, layout = on_host(answer), request.layout()
    for name in sorted(answer.keys() & layout.keys()):
        if not _is_within(answer[name], layout[name]):
            warn(f"In its answer to {request.name!r}, {name} is not finite or is beyond its bounds, and is clipped.")
            answer[name] = _clip(answer[name], layout[name])
    return answer


def _is_within(tensor: Tensor, expected: Expected) -> bool:
    extremes = tensor.detach().aminmax() if tensor.numel() else ()
    return all(expected.low <= each.item() <= expected.high for each in extremes)


def _clip(tensor: Tensor, expected: Expected) -> Tensor:
    limits = torch.finfo(tensor.dtype) if tensor.is_floating_point() else torch.iinfo(tensor.dtype)
    low, high = max(expected.low, limits.min), min(expected.high, limits.max)
    return tensor.double().nan_to_num(0).clamp(low, high).to(tensor.dtype)
