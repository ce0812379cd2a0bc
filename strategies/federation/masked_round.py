"""A round whose replies are masked, so that only the sum of all of them means anything."""

import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from can_flower.console import warn
from can_flower.messages import FEWEST_IN_A_SUM, Payload
from can_flower.messages.envelope import Masks
from strategies.federation.round import Answer, QuorumError, Result, Round


@dataclass
class MaskedRound(Round[Answer]):
    """If a site is lost, the masks do not cancel, and the others are asked again without it.

    ``part`` tells apart two sums of one exchange.
    """

    part: str = ""

    def attempt(self, requests: dict[str, Payload], gather: Callable[[Iterator[tuple[str, Answer]]], Result]) -> Result:
        roster, states = self.roster, self.delivery.states
        sites = [site for site in sorted(requests) if site in roster.nodes]
        for site in sorted(requests.keys() - set(sites)):
            self.fail(site, "absent")
        while len(sites) >= FEWEST_IN_A_SUM:
            keys = {site: roster.descriptions[site].public_key for site in sites}
            self.fields["masks"] = Masks(attempt=uuid.uuid4().hex, part=self.part, keys=keys)
            result = gather(self.answers(len(requests), self.collect({site: requests[site] for site in sites})))
            if self.counted == sites:
                return result
            self.delivery.states, sites, self.faults = states, self.counted, []
            warn("The masks of a lost site do not cancel, so that sum is void.")
        cause = f"A secure sum needs {FEWEST_IN_A_SUM} sites, and only these can give one: {sites}."
        if self.required:
            raise QuorumError("\n  ".join([cause, *self.faults]))
        warn(f"{cause} The run goes on without.")
        self.counted = []
        return gather(iter(()))
