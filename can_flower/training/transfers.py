"""Moving tensors to and from a GPU with few copies and waits. A tensor that is there already is not copied."""

from collections import defaultdict
from collections.abc import Mapping
from typing import TypeVar

import torch
from torch import Tensor

Key = TypeVar("Key")

HOST = torch.device("cpu")
MOST_PINNED = 2**28
"""Torch never gives pinned memory back, so a larger tensor goes by a copy that waits."""


def move(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor to a device. A copy to a GPU goes through pinned memory, so that the host need not wait."""
    if tensor.is_cpu and device.type == "cuda" and tensor.nbytes <= MOST_PINNED:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def move_all(tensors: Mapping[Key, Tensor], device: torch.device) -> dict[Key, Tensor]:
    """Move tensors with one flat copy for each dtype, and at most one wait. What moved is a view, without gradient."""
    moved = dict(tensors)
    groups = defaultdict(list)
    for key, tensor in tensors.items():
        if tensor.device.type != device.type:
            groups[tensor.device, tensor.dtype].append(key)
    for (source, dtype), keys in groups.items():
        parts = [tensors[key].detach().flatten() for key in keys]
        sizes = [len(part) for part in parts]
        pinned = sum(sizes) * dtype.itemsize <= MOST_PINNED
        flat = torch.empty(sum(sizes), dtype=dtype, device=source, pin_memory=pinned and source == HOST)
        torch.cat(parts, out=flat)
        for key, part in zip(keys, flat.to(device, non_blocking=pinned).split(sizes), strict=True):
            moved[key] = part.view(tensors[key].shape)
    for source in {source for source, _ in groups if source.type == "cuda"}:
        torch.cuda.synchronize(source)
    return moved


def on_host(tensors: Mapping[Key, Tensor]) -> dict[Key, Tensor]:
    """Move tensors to the CPU."""
    return move_all(tensors, HOST)
