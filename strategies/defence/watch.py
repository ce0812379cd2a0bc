"""Names the sites that look wrong, and with ``federation.defence=robust`` keeps them out of every sum and mean."""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import TypeVar

import torch

from can_flower.console import warn
from can_flower.head.gaussian import Gaussians
from can_flower.messages import MODEL, Payload, Tensors
from can_flower.privacy.noise import coarse_deviation_for
from can_flower.training.loop import learning_rate
from strategies.defence import sizes, sums, suspects
from strategies.defence.directions import direction_findings
from strategies.defence.sizes import Start, count_findings, count_scales
from strategies.defence.suspects import MIN_SITES, Finding
from strategies.federation.roster import Roster
from strategies.federation.totals import Update

Item = TypeVar("Item")
Parts = Iterable[tuple[str, Tensors]]

PEAKS = "model/longest changes"
"""In a method's state, by site."""
WITNESSES = ("", "\0")
"""Stand for the stored Gaussians, which several sites have vouched for."""


class Watch:
    """A site is left out from when it is named until the task ends. While nothing stands out, nothing is changed."""

    def __init__(self, roster: Roster, state: Payload) -> None:
        self.roster, self.state, self.settings = roster, state, roster.delivery.envelope.settings
        self.defends = self.settings.federation.defence == "robust"

    @property
    def left_out(self) -> set[str]:
        return suspects.excluded(self.state.values, self.roster.task.index + 1) if self.defends else set()

    def name(self, findings: Mapping[str, Finding]) -> None:
        if len(self.roster.descriptions) < MIN_SITES:
            return
        task = self.roster.task.index + 1
        for site, finding in sorted(findings.items()):
            if site not in WITNESSES and suspects.record(self.state.values, site, finding, task):
                done = "It is left out of the rest of this task." if finding.excludes else "Its weight is capped."
                outcome = done if self.defends else "It still counts, since federation.defence is not robust."
                warn(f"{site} looks wrong in task {task}: {finding.reason}. {outcome}")

    def trusted(self, parts: Iterable[tuple[str, Item]]) -> Iterator[tuple[str, Item]]:
        left_out = self.left_out
        return ((site, part) for site, part in parts if site not in left_out)

    def updates(self, updates: Mapping[str, Update], start: Start, number: int) -> dict[str, Update]:
        """The updates that count in the round of this number. Sites outside it still set the reference sizes."""
        task, training, left_out = self.roster.task, self.settings.training, self.left_out
        # A late reply was trained at the rate of an earlier round.
        rate = learning_rate(training, max(0, min(number, training.rounds) - 1 - self.settings.federation.staleness))
        judged = dict(self.trusted(updates.items()))
        counts = {site: each.images_of(task) for site, each in self.roster.descriptions.items()}
        images = {site: sum(own) for site, own in counts.items() if any(own) and site not in left_out}
        images |= {site: update.examples for site, update in judged.items()}
        lengths = {site: sizes.update_norms(update, start, rate) for site, update in judged.items()}
        busy = {site: lengths[site] for site, update in judged.items() if abs(update.loss) >= sizes.IDLE_LOSS}
        earlier = self.state.values.get(PEAKS, {})
        peaks = sizes.peak_norms(earlier, busy)
        findings = sizes.variance_findings(judged, start) | sizes.norm_findings(lengths, peaks, images)
        sound = {site: update for site, update in judged.items() if site not in findings}
        opposed = direction_findings(sound, start[MODEL], task, number, counts)
        named = suspects.excluded(self.state.values, task.index + 1)  # Later rounds cannot tell the cause as well.
        self.name(count_findings(images))
        self.name(findings | {site: each for site, each in opposed.items() if site not in named})
        findings |= opposed
        long = sizes.norm_scales(lengths, peaks)
        usual = {site: own for site, own in busy.items() if site not in findings and site not in long}
        self.state.values[PEAKS] = sizes.peak_norms(earlier, usual)
        if not self.defends:
            return dict(updates)
        kept, many = dict(self.trusted(updates.items())), count_scales(dict(self.trusted(images.items())))
        self._tally(updates, long.keys() | many.keys())
        for site in kept.keys() & many.keys():
            kept[site] = replace(kept[site], examples=round(kept[site].examples * many[site]))
        for site in kept.keys() & long.keys():
            kept[site] = sizes.clipped(kept[site], start, long[site])
        return kept

    def total(self, add_up: Callable[[Callable[[Parts], Parts]], Tensors], *, drift: bool) -> Tensors:
        """Sums of features. ``add_up`` asks the sites, and adds up what comes through the filter that it is given.

        A sum holds one reply at a time, so to take a site out of it the defence asks again.
        """
        shares: dict[str, float] = {}
        while True:
            summaries, left_out = dict[str, sums.Summary](), self.left_out
            total = add_up(partial(self._passing, summaries, shares | dict.fromkeys(left_out, 0)))
            further = self._judge(dict(self.trusted(summaries.items())), shares, drift)
            if not further and left_out == self.left_out:
                self._tally(summaries, shares)
                return total
            shares |= {site: shares.get(site, 1) * share for site, share in further.items()}
            del total

    def _passing(self, summaries: dict[str, sums.Summary], shares: Mapping[str, float], parts: Parts) -> Parts:
        summaries.clear()  # A missed quorum is tried again.
        for site, part in parts:
            summaries[site] = self._summarise(part)
            yield site, _weighted(part, shares.get(site, 1))

    def without_left_out(self, parts: Parts) -> Parts:
        """For any other sum. It keeps its shape even if nobody is left."""
        left_out = self.left_out
        for site, part in parts:
            yield site, {name: torch.zeros_like(each) for name, each in part.items()} if site in left_out else part

    def each(self, answers: Mapping[str, Tensors]) -> dict[str, Tensors]:
        """The same for sums of features that are kept apart."""
        shares = self._judge({site: self._summarise(part) for site, part in self.trusted(answers.items())}, {}, False)
        self._tally(answers, shares)
        return {site: _weighted(part, shares.get(site, 1)) for site, part in self.trusted(answers.items())}

    def check_labels(self, answers: Mapping[str, Tensors]) -> None:
        """From sums of features that enter no model."""
        summaries = {site: sums.summarise(part) for site, part in answers.items()}
        self.name(sums.sum_findings(summaries, self.roster.task.history[-1]))

    def _summarise(self, moments: Tensors) -> sums.Summary:
        privacy = self.settings.privacy
        if privacy.epsilon:
            return sums.summarise_noisy(moments, coarse_deviation_for(privacy.epsilon, privacy.delta))
        return sums.summarise(moments)

    def _judge(self, summaries: dict[str, sums.Summary], shares: Mapping[str, float], drift: bool) -> dict[str, float]:
        """Names sites, and returns the share of each site's sums that may count, where that is not all."""
        task, stored = self.roster.task, self.state.bundles.get("gaussians")
        if len(summaries) < MIN_SITES and stored and not (drift or self.settings.privacy.epsilon):
            witness = sums.summarise_stored(Gaussians(**stored.tensors()), task.classes)
            summaries = summaries | dict.fromkeys(WITNESSES, witness)
        self.name(sums.sum_findings(summaries, task.history[-1]))
        left_out = self.left_out
        counts = {site: each.images * shares.get(site, 1) for site, each in summaries.items() if site not in left_out}
        self.name(count_findings(counts))
        return count_scales(counts) if self.defends else {}

    def _tally(self, answered: Iterable[str], reduced: Container[str]) -> None:
        left_out = self.left_out
        for site in answered:
            if site in left_out or site in reduced:
                suspects.tally(self.state.values, site, "left_out" if site in left_out else "reduced")


def _weighted(moments: Tensors, share: float) -> Tensors:
    """In place."""
    if share != 1:
        for tensor in moments.values():
            tensor.mul_(share)
    return moments
