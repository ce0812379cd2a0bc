"""``Defence``: names the sites that look wrong, and with ``federation.defence=robust`` keeps them out of the model."""

import math
from collections.abc import Collection, Container, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeVar, cast

import torch

from can_flower.config.conflicts import MIN_SITES
from can_flower.console import warn
from can_flower.data.tasks import Task
from can_flower.defence.exchanges import LabelsAgainstHead, OwnLabelCheck
from can_flower.errors import FederationError
from can_flower.head.amendments import Differing, Rebuild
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
from strategies.defence.directions import DOMINANT_CLASS_FRACTION, direction_findings
from strategies.defence.labels import finding_of
from strategies.defence.suspects import Finding, Rule
from strategies.federation.attempt import Attempt, DeadEndError
from strategies.federation.roster import Roster
from strategies.federation.totals import Contribution

Item = TypeVar("Item")

PEAKS = "model/longest changes"
"""In the strategy's state: each site's largest update norms so far."""
STORED_REFERENCES = ("", "\0")
"""The names under which the stored Gaussians stand in for two sites, since several have vouched for them."""
OF_A_GROUP = "it is this group's sum that looks wrong, and masks hide through which of its sites"
REMEDIES = (
    "Nothing of it was learnt, and masks hide which site is the cause. To have that site named and left out, start a "
    "new run with federation.secure_sums=false, or from six sites on with federation.group_size=3. Deployed sites must "
    "allow it in their policies: the first by `secure_sums: false`, and the second by `regrouping: true`."
)


class Defence:
    """Keeps the record of suspects, and has a screen for each type of exchange.

    A site is excluded from when it is named until the task ends. While nothing stands out, nothing is changed.
    The screens treat the sum of a masked group as they do one site's answer.
    """

    def __init__(self, roster: Roster, model: Classifier, state: Payload) -> None:
        self.roster = roster
        self.model = model
        self.state = state
        self.settings = roster.delivery.envelope.settings
        self.robust = self.settings.federation.defence == "robust"
        self.masked = bool(self.settings.federation.secure_sums)
        self.rules: dict[type[Exchange], Rule] = {}
        """A method's own bounds on the answers to its exchanges."""
        self.groups: dict[str, tuple[str, ...]] = {}
        """The sites of each contribution so far that was the sum of several."""

    def screen(self, attempt: Attempt) -> "Screen":
        """Return a new screen for an exchange."""
        size = self.settings.federation.group_size
        several_groups = size and len(self.roster.descriptions) >= 2 * size
        screens = SCREENS_OF_A_TOTAL if self.masked and attempt.exchange.combine and not several_groups else SCREENS
        kind = next(screens[base] for base in type(attempt.exchange).__mro__ if base in screens)
        return kind(self, attempt)

    def askable(self, attempt: Attempt, sites: Collection[str]) -> list[str]:
        """Return those of the sites to ask. Nothing can be taken out of a masked sum, so no excluded site enters one.

        It is still told how the model does there, and can amend what it gave to earlier tasks.
        """
        if not (self.masked and attempt.exchange.combine) or isinstance(attempt.exchange, Hits | Differing):
            return list(sites)
        excluded = self.excluded(attempt.task)
        if attempt.required and not attempt.round and sites and excluded.issuperset(sites):
            raise self._stop(f"Every site looks wrong in task {attempt.task.index + 1}, so none is left to ask.")
        return [site for site in sites if site not in excluded]

    def excluded(self, task: Task) -> set[str]:
        """Return the sites whose answers do not count in this task, and the groups that have any of them."""
        named = suspects.excluded(self.state.values, task.index + 1) if self.robust else set()
        return named | {group for group, sites in self.groups.items() if named.intersection(sites)}

    def name(self, findings: Mapping[str, Finding], task: Task) -> None:
        """Record these findings, and warn of those that are new."""
        if len(self.roster.descriptions) < MIN_SITES:
            return
        number = task.index + 1
        for site, finding in sorted(findings.items()):
            if group := self.groups.get(site, ()):
                finding = finding._replace(reason=f"{OF_A_GROUP}: {finding.reason}")
            if site not in STORED_REFERENCES and suspects.record(self.state.values, site, finding, number, group):
                outcome = finding.outcome if self.robust else "It still counts, since federation.defence is not robust."
                warn(f"{site} looks wrong in task {number}: {finding.reason}. {outcome}")

    def refuse_total(self, fault: str, task: Task) -> None:
        """Stop at a sum over all sites that no honest sites could give, or without the defence warn of it."""
        found = f"In task {task.index + 1}, the sites' total has {fault}."
        if self.robust:
            raise self._stop(f"{found} {REMEDIES}")
        warn(f"{found} It still counts, since federation.defence is not robust.")

    def _stop(self, cause: str) -> FederationError:
        """Return the error that ends the run. Only deployed sites can be mended before a resume."""
        return DeadEndError(cause) if self.roster.simulated else FederationError(cause)


class Screen:
    """Judges the contributions to one exchange. This one lets all of them pass."""

    def __init__(self, defence: Defence, attempt: Attempt) -> None:
        self.defence = defence
        self.exchange = attempt.exchange
        self.task = attempt.task
        self.round = attempt.round

    def admit(self, contributions: Iterator[Contribution]) -> Iterator[Contribution]:
        """Yield the contributions as they may be added, one at a time."""
        for contribution in contributions:
            if len(contribution.sites) > 1:
                self.defence.groups[contribution.name] = contribution.sites
            yield contribution

    def judge(self, result: Any) -> Any:
        """Return the result of an attempt that had its quorum as it may count, or ``None`` to ask all sites again."""
        return result

    def trusted(self, by_site: Mapping[str, Item]) -> dict[str, Item]:
        excluded = self.defence.excluded(self.task)
        return {site: item for site, item in by_site.items() if site not in excluded}

    def tally(self, answered: Iterable[str], reduced: Container[str]) -> None:
        excluded = self.defence.excluded(self.task)
        unasked = excluded & self.defence.state.values.get(suspects.SUSPECTS, {}).keys() if self.defence.masked else ()
        for site in dict.fromkeys([*answered, *sorted(unasked)]):
            if site in excluded or site in reduced:
                suspects.tally(self.defence.state.values, site, "left_out" if site in excluded else "reduced")

    def images(self) -> dict[str, list[int]]:
        """Return how many images each site has said that it has of each of the task's classes. Masks hide that."""
        if self.defence.masked:
            return {}
        return {site: each.images_of(self.task) for site, each in self.defence.roster.descriptions.items()}


class ExclusionScreen(Screen):
    """Leaves out the excluded sites, and applies the method's own rule. A sum keeps its shape if nobody is left."""

    def admit(self, contributions: Iterator[Contribution]) -> Iterator[Contribution]:
        for contribution in super().admit(contributions):
            if contribution.name not in self.defence.excluded(self.task):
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
        # Without the sites' counts, a large sum may be that of a large site.
        measured = self.exchange.combine and self.exchange.reveals == Reveals.FEATURE_SUMS and self.images()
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
        rate = learning_rate(settings.training, earliest, self.task.index)
        norms = {site: sizes.update_norms(update, start, rate) for site, update in updates.items()}
        busy = {site: norms[site] for site, update in updates.items() if abs(update.loss) >= sizes.IDLE_LOSS}
        earlier = defence.state.values.get(PEAKS, {})
        peaks = sizes.peak_norms(earlier, busy)
        findings = sizes.variance_findings(updates, start) | sizes.norm_findings(norms, peaks, images)
        sound = {site: update for site, update in updates.items() if site not in findings}
        opposed = direction_findings(sound, start[MODEL], self.task, number, self._one_class_sites(sound))
        named = suspects.excluded(defence.state.values, self.task.index + 1)  # Later rounds tell the cause less well.
        defence.name(sizes.count_findings(images), self.task)
        defence.name(findings | {site: each for site, each in opposed.items() if site not in named}, self.task)
        long = sizes.norm_scales(norms, peaks)
        usual = {site: own for site, own in busy.items() if site not in findings | opposed and site not in long}
        defence.state.values[PEAKS] = sizes.peak_norms(earlier, usual)
        return long

    def _one_class_sites(self, updates: dict[str, Update]) -> set[str]:
        """Return those that have nearly all their images in one class, or of which masks hide whether they have."""
        counts = self.images()
        mixed = {site for site, own in counts.items() if max(own) <= DOMINANT_CLASS_FRACTION * sum(own)}
        return updates.keys() - mixed

    def _start(self) -> sizes.Start:
        model, companion = self.defence.model, cast(Train, self.exchange).companion
        frozen = model.backbone.state_dict(prefix="backbone.") if model.frozen else {}
        start = {COMPANION: companion.tensors()} if companion else {}
        return start | {MODEL: on_host({name: each for name, each in model.state_dict().items() if name not in frozen})}


class TotalUpdateScreen(UpdateScreen):
    """Refuses a mean of all sites' models that no training could give."""

    def judge(self, updates: dict[str, Update]) -> dict[str, Update]:
        if sizes.variance_findings(updates, self._start()):
            self.defence.refuse_total("BatchNorm variances below zero, which no training could give", self.task)
        self.tally((), ())
        return updates


class MomentScreen(Screen):
    """Judges sums of features by a small summary of each, so that they can still be added one at a time."""

    exchange: Moments

    def __init__(self, defence: Defence, attempt: Attempt) -> None:
        super().__init__(defence, attempt)
        self.scales: dict[str, float] = {}
        """The factors on the sums of the sites that claim too many images."""

    def admit(self, contributions: Iterator[Contribution]) -> Iterator[Contribution]:
        self.summaries: dict[str, sums.Summary] = {}
        for contribution in super().admit(contributions):
            site = contribution.name
            self.summaries[site] = self._summarise(contribution)
            _scale(contribution.answer, 0 if site in self.defence.excluded(self.task) else self.scales.get(site, 1))
            yield contribution

    def judge(self, result: Any) -> Any:
        excluded = self.defence.excluded(self.task)
        further = self._name_suspects()
        if further or excluded != self.defence.excluded(self.task):
            self.scales |= {site: self.scales.get(site, 1) * scale for site, scale in further.items()}
            return None
        self.tally(self.summaries, self.scales)
        return result

    def _summarise(self, contribution: Contribution) -> sums.Summary:
        if isinstance(self.exchange, NoisyMoments):
            # Each site of a group adds at most the whole noise.
            deviation = self.exchange.deviation(self.defence.settings) * math.sqrt(len(contribution.sites))
            return sums.summarise_noisy(contribution.answer, deviation)
        return sums.summarise(contribution.answer, unit_length=self.exchange.descriptor.unit_length)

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


class TotalMomentScreen(MomentScreen):
    """Refuses a sum of all sites' features that no images could give."""

    def judge(self, result: Any) -> Any:
        if not all(summary.possible for summary in self.summaries.values()):
            self.defence.refuse_total("sums of features that no images could give", self.task)
        self.tally((), ())
        return result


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


class OwnLabelScreen(Screen):
    """Names the sites that find their own labels wrong, unless so many do that the right ones may be among them."""

    def judge(self, answers: dict[str, Tensors]) -> dict[str, Tensors]:
        verdicts = {site: verdict for site, each in answers.items() if (verdict := OwnLabelCheck.verdict_of(each))}
        findings = {site: finding_of(verdict, self.task.history[-1]) for site, verdict in verdicts.items()}
        if 2 * len(findings) < len(answers.keys() & self.defence.roster.holders):
            self.defence.name(findings, self.task)
        elif findings:
            warn(
                f"In task {self.task.index + 1}, half or more of the sites find their labels at odds with the others', "
                "so none is named or left out. They should compare their folders."
                + "".join(f"\n  {site}: {finding.reason}" for site, finding in findings.items())
            )
        return answers


class HeadLabelScreen(Screen):
    """Names the sites that find their own labels at odds with the head's, for which the others have vouched."""

    def judge(self, answers: dict[str, Tensors]) -> dict[str, Tensors]:
        verdicts = {site: verdict for site, each in answers.items() if (verdict := OwnLabelCheck.verdict_of(each))}
        self.defence.name({site: finding_of(each, self.task.history[-1]) for site, each in verdicts.items()}, self.task)
        return answers


SCREENS: dict[type, type[Screen]] = {
    LabelsAgainstHead: HeadLabelScreen,
    OwnLabelCheck: OwnLabelScreen,
    Train: UpdateScreen,
    Moments: MomentScreen,
    OwnMoments: OwnMomentScreen,
    LabelCheck: LabelScreen,
    PatchSums: ExclusionScreen,  # A small site sends zeros for most filters, so sizes tell nothing.
    Differing: Screen,  # Of an amendment, the head judges what it leads to.
    Rebuild: Screen,
    Describe: Screen,
    Close: Screen,
    Hits: Screen,  # A site that is excluded is still told how the model does there.
    Exchange: SumScreen,
}
"""By type of exchange. The nearest base of an exchange's class decides."""
SCREENS_OF_A_TOTAL: dict[type, type[Screen]] = {Train: TotalUpdateScreen, Moments: TotalMomentScreen, Exchange: Screen}
"""The same, where the server has one sum over all sites."""


def _scale(moments: Tensors, factor: float) -> Tensors:
    """Multiply the sums by a factor, in place."""
    if factor != 1:
        for tensor in moments.values():
            tensor.mul_(factor)
    return moments
