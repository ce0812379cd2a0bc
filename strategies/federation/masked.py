"""Sums of masked replies. No single reply can be checked, so the total is."""

from collections.abc import Iterable, Iterator, Mapping

import torch

from can_flower.errors import FederationError
from can_flower.messages import ANSWER, MODEL, REPORT, Payload, Tensors, under
from can_flower.messages.exchange import MOST_IMAGES, Expected, Layout, checked
from can_flower.privacy.masking import from_fixed_point
from strategies.federation.aggregate import aggregate
from strategies.federation.totals import Totals

REPORT_LAYOUT = {"examples": Expected((), torch.int64, 1, MOST_IMAGES), "loss": Expected((), torch.float64)}


class MaskedSum:
    """``layouts`` has what each bundle of a reply would hold without its masks."""

    def __init__(self, layouts: Mapping[str, Layout]) -> None:
        self.layouts, self._total, self._sites = layouts, dict[str, torch.Tensor](), 0

    def read(self, reply: Payload) -> Tensors:
        words: Tensors = {}
        for part, layout in self.layouts.items():
            masked = {name: Expected(each.shape, torch.int64) for name, each in layout.items()}
            words |= {f"{part}:{name}": each for name, each in checked(reply.bundles[part].tensors(), masked).items()}
        return words

    def gather(self, answers: Iterable[tuple[str, Tensors]]) -> None:
        """The sum wraps round at 64 bits, as the masks did."""
        sites: list[str] = []

        def counted() -> Iterator[tuple[str, Tensors]]:
            for site, words in answers:
                sites.append(site)
                yield site, words

        self._total = aggregate(counted())
        self._sites = len(sites)

    def total(self, part: str, divisor: int = 1) -> Tensors:
        """The sum, or with a divisor the mean."""
        layout = self.layouts[part]
        if divisor == 1:
            layout = {name: _of_a_sum(each, self._sites) for name, each in layout.items()}
        try:
            return checked(from_fixed_point(under(f"{part}:", self._total), layout, divisor), layout)
        except ValueError as error:
            raise FederationError(f"The secure sum is spoilt, and its masks hide by which site: {error}.") from None


def _of_a_sum(one: Expected, sites: int) -> Expected:
    """What so many answers add up to, if each is as expected."""
    dtype = torch.int64 if one.dtype and not one.dtype.is_floating_point else one.dtype
    return Expected(one.shape, dtype, sites * one.low, sites * one.high)


class MaskedTotals(Totals):
    """The sites have weighted their models before masking them, so there is no other mean of those."""

    def __init__(self, masked: MaskedSum, sites: int, weighting: str, frozen: Tensors) -> None:
        self._masked, self._weighting, self._frozen = masked, weighting, frozen
        report = masked.total(REPORT)
        self.sites, self.examples = sites, int(report["examples"])
        self.loss = float(report["loss"]) / self.examples

    def sum(self, part: str) -> Tensors:
        assert part == ANSWER, "Secure sums give only the mean of the models."
        return self._masked.total(part)

    def mean(self, part: str, weighting: str | None = None) -> Tensors:
        own = "uniform" if part == ANSWER else self._weighting
        assert (weighting or self._weighting) == own, f"Secure sums give this mean only with the weighting {own}."
        mean = self._masked.total(part, self.sites if own == "uniform" else self.examples)
        return self._frozen | mean if part == MODEL else mean
