"""A round's replies, as sums and means."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from can_flower.messages import MODEL, Payload, Tensors
from strategies.federation.aggregate import aggregate


@dataclass(frozen=True)
class Update:
    """A checked reply. ``parts`` has what was decoded besides the weights: the companion, and a method's answer."""

    weights: Tensors
    examples: int
    loss: float
    payload: Payload
    parts: Mapping[str, Tensors] = field(default_factory=dict)


class Totals:
    """A part is ``MODEL``, ``COMPANION`` or ``ANSWER``. ``frozen`` has the model's tensors that no site trains."""

    def __init__(self, updates: Mapping[str, Update], weighting: str, frozen: Tensors) -> None:
        self._updates, self._weighting, self._frozen = updates, weighting, frozen
        self.sites = len(updates)
        self.examples = sum(update.examples for update in updates.values())
        self.loss = sum(update.loss * update.examples for update in updates.values()) / self.examples

    def sum(self, part: str) -> Tensors:
        return aggregate(self._parts(part))

    def mean(self, part: str, weighting: str | None = None) -> Tensors:
        """By ``federation.weighting``, unless another is given."""
        uniform = (weighting or self._weighting) == "uniform"
        mean = aggregate(self._parts(part), lambda site: 1 if uniform else self._updates[site].examples)
        return self._frozen | mean if part == MODEL else mean  # Even a mean of equal numbers would be rounded.

    def _parts(self, part: str) -> Iterator[tuple[str, Tensors]]:
        for site, update in self._updates.items():
            trained = {name: each for name, each in update.weights.items() if name not in self._frozen}
            yield site, trained if part == MODEL else update.parts[part]
