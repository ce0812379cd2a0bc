"""The one place in which the sites' tensors are added up."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from can_flower.messages import Tensors


def aggregate(parts: Iterable[tuple[str, Tensors]], weight: Callable[[str], float] | None = None) -> Tensors:
    """The sum of the sites' tensors, in the order given, or their mean if each site has a ``weight``.

    A sum holds one site's tensors at a time. In a mean, integers such as BatchNorm's step count keep their type.
    """
    total: Tensors = {}
    if weight is None:
        for _, part in parts:
            total = total or {name: _zeros(tensor) for name, tensor in part.items()}
            for name, tensor in part.items():
                total[name] += tensor
        return total
    by_site = dict(parts)
    whole = sum(map(weight, by_site))
    for name, first in next(iter(by_site.values()), {}).items():
        mean = _zeros(first) if first.is_floating_point() else _zeros(first).double()
        for site, part in by_site.items():
            mean.add_(part[name], alpha=weight(site) / whole)
        total[name] = mean if first.is_floating_point() else mean.round().to(first.dtype)
    return total


def _zeros(like: Tensor) -> Tensor:
    narrowest = torch.float32 if like.is_floating_point() else torch.int64
    return torch.zeros_like(like, dtype=torch.promote_types(like.dtype, narrowest))
