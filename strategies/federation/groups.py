"""Whose answers the server sees only together: each site's alone, or under masks those of all sites as one sum."""

import uuid
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch

from can_flower.config import Settings
from can_flower.console import warn
from can_flower.errors import FederationError
from can_flower.messages import FEWEST_IN_A_SUM, Payload, Tensors, under
from can_flower.messages.envelope import Masks
from can_flower.messages.exchange import Exchange, Expected, Layout, checked
from can_flower.privacy.masking import from_fixed_point
from strategies.federation.arrivals import Reader
from strategies.federation.attempt import Attempt, Requests
from strategies.federation.totals import Contribution, aggregate


class SingleSites:
    """Each site is a group of its own."""

    smallest = 1
    """The fewest sites whose answers the server can have."""

    def form(self, attempt: Attempt, requests: Requests) -> Requests:
        """Put the sites into groups, and return the requests of those that have one."""
        return requests

    def reader(self, exchange: Exchange) -> Reader:
        """Return the function that decodes and checks one site's reply."""
        return exchange.read

    def contributions(self, attempt: Attempt, answers: Iterable[tuple[str, Any]]) -> Iterator[Contribution]:
        """Yield the answer of each group that is complete."""
        return (Contribution((site,), answer) for site, answer in answers)

    def is_void(self, attempt: Attempt) -> bool:
        """Return whether a lost site has spoilt the others' answers."""
        return False

    def names(self, attempt: Attempt) -> dict[str, str]:
        """Return the name of the contribution that each site's answer is in."""
        return {site: site for site in attempt.states}


class MaskedGroup(SingleSites):
    """All sites mask their answers, so that only the sum of all of them means anything."""

    smallest = FEWEST_IN_A_SUM

    def form(self, attempt: Attempt, requests: Requests) -> Requests:
        roster = attempt.roster
        sites = sorted(site for site in requests if site in roster.nodes and roster.descriptions[site].public_key)
        for site in sorted(requests.keys() - sites):
            attempt.lose(site, "it has sent no key for secure sums" if site in roster.nodes else "absent")
        if len(sites) < self.smallest:
            cause = f"A secure sum needs {self.smallest} sites, and only these can give one: {sites}."
            if attempt.required:
                raise attempt.shortfall(cause)
            warn(f"{cause} The run goes on without.")
            return {}
        keys = {site: roster.descriptions[site].public_key for site in sites}
        proofs = {site: proof for site in sites if (proof := roster.descriptions[site].proof)}
        masks = Masks(attempt=uuid.uuid4().hex, part=_part(attempt), keys=keys, proofs=proofs)
        attempt.masks = dict.fromkeys(sites, masks)
        return {site: requests[site] for site in sites}

    def reader(self, exchange: Exchange) -> Reader:
        return partial(_masked_words, exchange.summed_layouts())

    def contributions(self, attempt: Attempt, answers: Iterable[tuple[str, Any]]) -> Iterator[Contribution]:
        words = aggregate(answers)  # The sum wraps round at 64 bits, as the masks did.
        if attempt.states and not self.is_void(attempt):
            sites = tuple(attempt.states)
            total = partial(_unmasked, words, attempt.exchange.summed_layouts(), len(sites))
            yield Contribution(sites, attempt.exchange.read_sum(total, len(sites)))

    def is_void(self, attempt: Attempt) -> bool:
        return attempt.states.keys() != attempt.masks.keys()

    def names(self, attempt: Attempt) -> dict[str, str]:
        return dict.fromkeys(attempt.states, Contribution(tuple(attempt.states), None).name)


def groups_for(settings: Settings) -> SingleSites:
    """Return the kind of groups that the settings ask for."""
    return MaskedGroup() if settings.federation.secure_sums else SingleSites()


def _part(attempt: Attempt) -> str:
    """Return what tells two sums of one exchange apart. Sites have it in their stored records of used masks."""
    fields = dict(attempt.exchange)
    return "" if attempt.round else f"{fields.get('part', '')} {fields.get('set_aside', '')}"


def _masked_words(layouts: dict[str, Layout], reply: Payload) -> Tensors:
    """Return a masked reply's 64-bit words. Nothing but their shapes can be checked."""
    words: Tensors = {}
    for part, layout in layouts.items():
        masked = {name: Expected(each.shape, torch.int64) for name, each in layout.items()}
        words |= {f"{part}:{name}": each for name, each in checked(reply.bundles[part].tensors(), masked).items()}
    return words


def _unmasked(words: Tensors, layouts: dict[str, Layout], sites: int, part: str, divisor: int) -> Tensors:
    """Return one part of the sum of so many sites' words, over a divisor, if it is within the declared bounds."""
    layout = layouts[part]
    if divisor == 1:
        layout = {name: _bounds_of_a_sum(each, sites) for name, each in layout.items()}
    try:
        return checked(from_fixed_point(under(f"{part}:", words), layout, divisor), layout)
    except ValueError as error:
        raise FederationError(f"The secure sum is spoilt, and its masks hide by which site: {error}.") from None


def _bounds_of_a_sum(one: Expected, sites: int) -> Expected:
    dtype = torch.int64 if one.dtype and not one.dtype.is_floating_point else one.dtype
    return Expected(one.shape, dtype, sites * one.low, sites * one.high)
