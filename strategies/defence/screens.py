"""``Defence``: names the sites that look wrong, and with ``federation.defence=robust`` keeps them out of the model."""

from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar, cast

import torch

from can_flower.config.conflicts import MIN_SITES
from can_flower.console import warn
from can_flower.data.tasks import Task
from can_flower.head.exchanges import LabelCheck, Moments, NoisyMoments, OwnMoments, PatchSums
from can_flower.head.gaussian import Gaussians
from can_flower.messages import COMPANION, GAUSSIANS, MODEL, Payload, Tensors
from can_flower.messages.exchange import Exchange, Reveals
from can_flower.messages.reports import Close, Describe, Hits
from can_flower.messages.training import Train, Update
from can_flower.models.classifier import Classifier
from can_flower.training.loop import learning_rate
from can_flower.training.transfers import on_host
from strategies.defence import sizes, sums, suspects
from strategies.defence.directions import direction_findings
from strategies.defence.suspects import Finding, Rule
from strategies.federation.attempt import Attempt
from strategies.federation.roster import Roster
from strategies.federation.totals import Contribution

Item = TypeVar("Item")

PEAKS = "model/longest changes"
"""In the strategy's state: each site's largest update norms so far."""
STORED_REFERENCES = ("", "\0")
"""The names under which the stored Gaussians stand in for two sites, since several have vouched for them."""


class Defence:
    """Keeps the record of suspects, and has a screen for each type of exchange.

    A site is excluded from when it is named until the task ends. While nothing stands out, nothing is changed.
    """

    def __init__(self, roster: Roster, model: Classifier, state: Payload) -> None:
        self.roster = roster
        self.model = model
        self.state = state
        self.settings = roster.delivery.envelope.settings
        self.robust = self.settings.federation.defence == "robust"
        self.rules: dict[type[Exchange], Rule] = {}
        """A method's own bounds on the answers to its exchanges."""

    def screen(self, attempt: Attempt, *, compared: bool) -> "Screen":
        """Return a new screen for an exchange. A sum over all sites is not ``compared`` with anything."""
        kind = next(SCREENS[base] for base in type(attempt.exchange).__mro__ if base in SCREENS)
        return (kind if compared else Screen)(self, attempt)

    def excluded(self, task: Task) -> set[str]:
        """Return the sites whose answers do not count in this task."""
        return suspects.excluded(self.state.values, task.index + 1) if self.robust else set()

    def name(self, findings: Mapping[str, Finding], task: Task) -> None:
        """Record these findings, and warn of those that are new."""
        if len(self.roster.descriptions) < MIN_SITES:
            return
        number = task.index + 1
        for site, finding in sorted(findings.items()):
            if site not in STORED_REFERENCES and suspects.record(self.state.values, site, finding, number):
                done = "It is left out of the rest of this task." if finding.excludes else "Its weight is capped."
                outcome = done if self.robust else "It still counts, since federation.defence is not robust."
                warn(f"{site} looks wrong in task {number}: {finding.reason}. {outcome}")


class Screen:
    """Judges the contributions to one exchange. This one lets all of them pass."""

    def __init__(self, defence: Defence, attempt: Attempt) -> None:
        self.defence = defence
        self.exchange = attempt.exchange
        self.task = attempt.task
        self.round = attempt.round

    def admit(self, contributions: Iterator[Contribution]) -> Iterator[Contribution]:
        """Yield the contributions as they may be added, one at a time."""
        return contributions

    def judge(self, result: Any) -> Any:
        """Return the result of an attempt that had its quorum as it may count, or ``None`` to ask all sites again."""
        return result

    def trusted(self, by_site: Mapping[str, Item]) -> dict[str, Item]:
        excluded = self.defence.excluded(self.task)
        return {site: item for site, item in by_site.items() if site not in excluded}

    def tally(self, answered: Iterable[str], reduced: Container[str]) -> None:
        excluded = self.defence.excluded(self.task)
        for site in answered:
            if site in excluded or site in reduced:
                suspects.tally(self.defence.state.values, site, "left_out" if site in excluded else "reduced")

    def images(self) -> dict[str, list[int]]:
        """Return how many images each site has said that it has of each of the task's classes."""
        return {site: each.images_of(self.task) for site, each in self.defence.roster.descriptions.items()}


class ExclusionScreen(Screen):
    """Leaves out the excluded sites, and applies the method's own rule. A sum keeps its shape if nobody is left."""

    def admit(self, contributions: Iterator[Contribution]) -> Iterator[Contribution]:
        excluded = self.defence.excluded(self.task)
        for contribution in contributions:
            if contribution.name not in excluded:
                yield contribution
            elif self.exchange.combine == "sum":
                yield contribution._replace(answer={n: torch.zeros_like(t) for n, t in contribution.answer.items()})

    def judge(self, result: Any) -> Any:
        if not (rule := self.defence.rules.get(type(self.exchange))):
            return result
        findings = {site: finding for site, answer in result.items() if (finding := rule(site, answer))}
        self.defence.name(findings, self.task)
        return self.trusted(result)


class SumScreen(ExclusionScreen):
    """The screen of an exchange with no other. It also names a site whose sums of features are far too large."""

    def admit(self, contributions: Iterator[Contribution]) -> Iterator[Contribution]:
        self.excluded = self.defence.excluded(self.task)
        self.norms: dict[str, sizes.Norms] = {}
        measured = self.exchange.combine and self.exchange.reveals == Reveals.FEATURE_SUMS
        for contribution in super().admit(contributions):
            if measured and contribution.name not in self.excluded:
                self.norms[contribution.name] = sizes.tensor_norms(contribution.answer)
            yield contribution

    def judge(self, result: Any) -> Any:
        if not self.norms:
            return super().judge(result)
        images = {site: max(1, sum(counts)) for site, counts in self.images().items() if site in self.norms}
        self.defence.name(sizes.sum_findings(self.norms, images), self.task)
        return result if self.defence.excluded(self.task) == self.excluded else None


class UpdateScreen(Screen):
    """Judges a round's updates by their size and direction. Sites outside the round still set the reference sizes."""

    def judge(self, updates: dict[str, Update]) -> dict[str, Update]:
        defence, start = self.defence, self._start()
        judged = self.trusted(updates)
        images = {site: sum(counts) for site, counts in self.trusted(self.images()).items() if any(counts)}
        images |= {site: update.examples for site, update in judged.items()}
        long = self._name_suspects(judged, start, images)
        if not defence.robust:
            return updates
        kept = self.trusted(updates)
        many = sizes.count_scales(self.trusted(images))
        self.tally(updates, long.keys() | many.keys())
        for site in kept.keys() & many.keys():
            kept[site] = replace(kept[site], examples=round(kept[site].examples * many[site]))
        for site in kept.keys() & long.keys():
            kept[site] = sizes.clipped(kept[site], start, long[site])
        return kept

    def _name_suspects(
        self, updates: dict[str, Update], start: sizes.Start, images: dict[str, int]
    ) -> dict[str, dict[str, float]]:
        """Name the sites that look wrong, and return the factors that shorten the updates which are too long."""
        defence, settings = self.defence, self.defence.settings
        number = self.round or settings.training.rounds
        # A late reply was trained at the rate of an earlier round.
        earliest = max(0, min(number, settings.training.rounds) - 1 - settings.federation.staleness)
        rate = learning_rate(settings.training, earliest)
        norms = {site: sizes.update_norms(update, start, rate) for site, update in updates.items()}
        busy = {site: norms[site] for site, update in updates.items() if abs(update.loss) >= sizes.IDLE_LOSS}
        earlier = defence.state.values.get(PEAKS, {})
        peaks = sizes.peak_norms(earlier, busy)
        findings = sizes.variance_findings(updates, start) | sizes.norm_findings(norms, peaks, images)
        sound = {site: update for site, update in updates.items() if site not in findings}
        opposed = direction_findings(sound, start[MODEL], self.task, number, self.images())
        named = suspects.excluded(defence.state.values, self.task.index + 1)  # Later rounds tell the cause less well.
        defence.name(sizes.count_findings(images), self.task)
        defence.name(findings | {site: each for site, each in opposed.items() if site not in named}, self.task)
        long = sizes.norm_scales(norms, peaks)
        usual = {site: own for site, own in busy.items() if site not in findings | opposed and site not in long}
        defence.state.values[PEAKS] = sizes.peak_norms(earlier, usual)
        return long

    def _start(self) -> sizes.Start:
        model, companion = self.defence.model, cast(Train, self.exchange).companion
        frozen = model.backbone.state_dict(prefix="backbone.") if model.frozen else {}
        start = {COMPANION: companion.tensors()} if companion else {}
        return start | {MODEL: on_host({name: each for name, each in model.state_dict().items() if name not in frozen})}


class MomentScreen(Screen):
    """Judges sums of features by a small summary of each, so that they can still be added one at a time."""

    exchange: Moments

    def __init__(self, defence: Defence, attempt: Attempt) -> None:
        super().__init__(defence, attempt)
        self.scales: dict[str, float] = {}
        """The factors on the sums of the sites that claim too many images."""

    def admit(self, contributions: Iterator[Contribution]) -> Iterator[Contribution]:
        self.excluded = self.defence.excluded(self.task)
        self.summaries: dict[str, sums.Summary] = {}
        for contribution in contributions:
            site = contribution.name
            self.summaries[site] = self._summarise(contribution.answer)
            _scale(contribution.answer, 0 if site in self.excluded else self.scales.get(site, 1))
            yield contribution

    def judge(self, result: Any) -> Any:
        further = self._name_suspects()
        if further or self.excluded != self.defence.excluded(self.task):
            self.scales |= {site: self.scales.get(site, 1) * scale for site, scale in further.items()}
            return None
        self.tally(self.summaries, self.scales)
        return result

    def _summarise(self, moments: Tensors) -> sums.Summary:
        if isinstance(self.exchange, NoisyMoments):
            return sums.summarise_noisy(moments, self.exchange.deviation(self.defence.settings))
        return sums.summarise(moments)

    def _name_suspects(self) -> dict[str, float]:
        """Name the sites that look wrong, and return the factors that cap those which claim too many images."""
        defence, summaries = self.defence, self.trusted(self.summaries)
        stored = defence.state.bundles.get(GAUSSIANS)
        comparable = not (self.exchange.old_feature_extractor or isinstance(self.exchange, NoisyMoments))
        if len(summaries) < MIN_SITES and stored and comparable:
            reference = sums.summarise_stored(Gaussians(**stored.tensors()), self.task.classes)
            summaries |= dict.fromkeys(STORED_REFERENCES, reference)
        defence.name(sums.sum_findings(summaries, self.task.history[-1]), self.task)
        counts = {site: each.images * self.scales.get(site, 1) for site, each in self.trusted(summaries).items()}
        defence.name(sizes.count_findings(counts), self.task)
        return sizes.count_scales(counts) if defence.robust else {}


class OwnMomentScreen(MomentScreen):
    """Judges sums of features that are kept apart, which need not be asked for again."""

    def judge(self, answers: dict[str, Tensors]) -> dict[str, Tensors]:
        scales = self._name_suspects()
        self.tally(answers, scales)
        return {site: _scale(moments, scales.get(site, 1)) for site, moments in self.trusted(answers).items()}


class LabelScreen(Screen):
    """Compares the sites' classes by sums of features that enter no model."""

    def judge(self, answers: dict[str, Tensors]) -> dict[str, Tensors]:
        summaries = {site: sums.summarise(moments) for site, moments in answers.items()}
        self.defence.name(sums.sum_findings(summaries, self.task.history[-1]), self.task)
        return answers


SCREENS: dict[type, type[Screen]] = {
    Train: UpdateScreen,
    Moments: MomentScreen,
    OwnMoments: OwnMomentScreen,
    LabelCheck: LabelScreen,
    PatchSums: ExclusionScreen,  # A small site sends zeros for most filters, so sizes tell nothing.
    Describe: Screen,
    Close: Screen,
    Hits: Screen,  # A site that is excluded is still told how the model does there.
    Exchange: SumScreen,
}
"""By type of exchange. The nearest base of an exchange's class decides."""


def _scale(moments: Tensors, factor: float) -> Tensors:
    """Multiply the sums by a factor, in place."""
    if factor != 1:
        for tensor in moments.values():
            tensor.mul_(factor)
    return moments
