"""The one place in which the sites' tensors are added up."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from can_flower.messages import MODEL, Tensors
from can_flower.messages.training import Update


class Contribution(NamedTuple):
    """The answer of one site, or of a group of sites together."""

    sites: tuple[str, ...]
    answer: Any

    @property
    def name(self) -> str:
        return name_of(self.sites)


def name_of(sites: Iterable[str]) -> str:
    """Return the name of these sites' contribution."""
    return " + ".join(sites)


def aggregate(parts: Iterable[tuple[str, Tensors]], weight: Callable[[str], float] | None = None) -> Tensors:
    """Return the sum of the named tensors, in the order given, or their mean if each name has a ``weight``.

    A sum holds one part at a time. In a mean, integers such as BatchNorm's step count keep their type.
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


class Totals:
    """A round's updates as sums and means. A part is ``MODEL``, ``COMPANION`` or ``ANSWER``.

    ``frozen`` has the model's tensors that no site trains.
    """

    def __init__(self, updates: Mapping[str, Update], weighting: str, frozen: Tensors) -> None:
        self._updates = updates
        self._weighting = weighting
        self._frozen = frozen
        self.sites = sum(update.sites for update in updates.values())
        self.examples = sum(update.examples for update in updates.values())
        self.loss = sum(update.loss * update.examples for update in updates.values()) / self.examples

    def sum(self, part: str) -> Tensors:
        """Return the sum of a part. Masks give that of the ``ANSWER`` alone."""
        return aggregate(self._parts(part))

    def mean(self, part: str, weighting: str | None = None) -> Tensors:
        """Return the mean of the model or the companion, by ``federation.weighting`` unless another is given."""
        uniform = (weighting or self._weighting) == "uniform"
        weights = {name: update.sites if uniform else update.examples for name, update in self._updates.items()}
        mean = aggregate(self._parts(part), weights.__getitem__)
        return self._frozen | mean if part == MODEL else mean  # Even a mean of equal numbers would be rounded.

    def _parts(self, part: str) -> Iterator[tuple[str, Tensors]]:
        for site, update in self._updates.items():
            trained = {name: each for name, each in update.weights.items() if name not in self._frozen}
            yield site, trained if part == MODEL else update.parts[part]


def _zeros(like: Tensor) -> Tensor:
    narrowest = torch.float32 if like.is_floating_point() else torch.int64
    return torch.zeros_like(like, dtype=torch.promote_types(like.dtype, narrowest))
