"""``GaussianHead``: a linear discriminant on the backbone's features, solved from the sites' sums."""

import math
from collections import Counter
from collections.abc import Iterable
from functools import cached_property, partial
from operator import add
from typing import Any, cast

import torch
from torch import Tensor

from can_flower.config import Settings
from can_flower.console import say, some_of, warn
from can_flower.data.split import DataSplit
from can_flower.data.tasks import Task
from can_flower.errors import InputError
from can_flower.evaluation.calibration import set_aside_count
from can_flower.evaluation.drift import Variation
from can_flower.head import gaussian, shrinkage
from can_flower.head.exchanges import HeadOptions, Moments, NoisyMoments, OwnMoments
from can_flower.head.gaussian import Gaussians
from can_flower.messages import RETIRED, Payload, Tensors, under
from can_flower.methods.table import method_of
from can_flower.models.classifier import Classifier
from can_flower.models.committee import assemble
from can_flower.models.descriptor import Descriptor, DescriptorOptions, is_sparse
from can_flower.privacy.noise import OFF_DIAGONAL
from strategies.defence.label_check import check_before_sums
from strategies.federation.loop import Federation
from strategies.federation.roster import Roster
from strategies.heads.base import Head
from strategies.heads.calibrating import calibrate, calibrated
from strategies.heads.patch_filters import FilterFitting
from strategies.heads.state import ContributionLog, GaussianState, merged


class GaussianHead(Head):
    """Under a backbone that trains, the old classes' Gaussians follow the features' drift."""

    def __init__(self, settings: Settings, state: Payload) -> None:
        self.settings = settings
        self.options = HeadOptions.pick(settings.method)
        self.run_state = state
        self.state = GaussianState(state)
        self.exchange = next(kind for kind in (NoisyMoments, OwnMoments, Moments) if kind.needed_by(settings))
        self.minimum_count = None if self.exchange is NoisyMoments else self.options.minimum_count
        self.tally = Counter()
        self._sparse: bool | None = None

    @property
    def calibrates_itself(self) -> bool:
        """Whether the method trains nothing. This imports it, which an edit of a stored run must not do."""
        return method_of(self.settings).round is None

    @cached_property
    def log(self) -> ContributionLog | None:
        """Who has given which sums. Only where the backbone stays do sums fit whenever they come."""
        return ContributionLog(self.run_state.values) if self.calibrates_itself else None

    def fit(self, model: Classifier, task: Task, federation: Federation, split: DataSplit) -> Iterable[Classifier]:
        """Bring the Gaussians up to this task. Images that are set aside calibrate the head that the others give."""
        self.added = 0
        solved = self._feature_extractor(model, federation)
        request = self._request(solved, task, federation)
        aside: dict[str, Any] = {"set_aside": split.head_calibration}
        if federation.roster.kind.own_images:
            self._add_late_sums(request.model_copy(update=aside), task, federation)
        if self.calibrates_itself:  # A method that trains has had its labels checked.
            check_before_sums(federation, request, self.state.gaussians)
        self.tally = Counter()
        # Under masks, or with groups, only the sum shows whether any site has enough persons to set some aside.
        calibrating = [] if request.tallied else self._calibrating_sites(federation, split)
        if calibrating or (request.tallied and split.head_calibration):
            gaussians = self._add(request.model_copy(update=aside | {"part": "fitted"}), federation)
            calibrating = calibrating or (list(federation.answered) if self.tally["aside"] else [])
        else:
            gaussians = self._add(request, federation)
        if calibrating:
            fitted = gaussians
            gaussians = self._add(request.model_copy(update=aside | {"part": "aside"}), federation, calibrating)
            if self.options.shrinkage == "auto":
                self._try_shrinkages(fitted, gaussian.difference(gaussians, fitted))
            predictor = self._discriminant(solved, self._usable(fitted))
            calibrate(predictor, federation, self.run_state, calibrating, minimum_count=request.minimum_count, **aside)
        self._require_classes(gaussians, task, federation.roster)
        self.state.feature_extractor = request.feature_extractor
        return [self._published(solved, gaussians)]

    def stored_model(self) -> Classifier:
        """Return the model that the stored Gaussians give, without asking any site."""
        extractor, gaussians = self.state.feature_extractor, self.state.gaussians
        assert extractor and gaussians
        solved = assemble(self.settings, {"descriptor": self.state.descriptor}, extractor.tensors())
        return calibrated(self._published(solved, gaussians), self.run_state)

    def _feature_extractor(self, model: Classifier, federation: Federation) -> Classifier:
        """Return the model's backbone as the head sees it, with patch filters that the first task has fitted."""
        if not self.state.descriptor:
            # Where training never flips an image, its mirror may be another class.
            mirror = self.options.mirror and self.settings.data.augmentation.flip
            self.state.descriptor = DescriptorOptions.pick(dict(self.options) | {"mirror": mirror}).model_dump()
        solved = Classifier(self.settings, DescriptorOptions.pick(self.state.descriptor)).with_backbone_of(model)
        if patches := cast(Descriptor, solved.backbone).patches:
            if stored := self.state.feature_extractor:
                patches.load_state_dict(under("backbone.patches.", stored.tensors()))
            else:
                FilterFitting(patches, federation, self.options.minimum_count).fit()
        return solved

    def _request(self, solved: Classifier, task: Task, federation: Federation) -> Moments:
        new, old = solved.pack(), self.state.feature_extractor
        guarded = self.minimum_count and self.settings.federation.secure_sums is not False
        return self.exchange(
            descriptor=DescriptorOptions.pick(self.state.descriptor),
            classes=len(task.classes),
            width=solved.width,
            minimum_count=self.options.minimum_count,
            feature_extractor=new,
            old_feature_extractor=None if old == new else old,
            sparse=bool(guarded) and self._is_sparse(solved),
            tallied=bool(self.minimum_count) and not federation.knows_counts,
        )

    def _is_sparse(self, solved: Classifier) -> bool:
        if self._sparse is None or not self.calibrates_itself:
            self._sparse = is_sparse(solved.backbone, self.settings.data.image_size, solved.head.weight.device)
        return self._sparse

    def _calibrating_sites(self, federation: Federation, split: DataSplit) -> list[str]:
        """Return the sites that say that they have enough images to set some aside."""
        aside = partial(set_aside_count, fraction=split.head_calibration, minimum_count=self.options.minimum_count)
        return [site for site, own in federation.images().items() if any(map(aside, own))]

    def _add_late_sums(self, request: Moments, now: Task, federation: Federation) -> None:
        """Add what the sites that are here now have not given to this stage's earlier tasks."""
        if not self.log:
            return
        roster = federation.roster
        roster.refresh()
        for index in self.log.tasks_of(roster.delivery.envelope.stage):
            if index >= now.index:
                continue
            task = Task(now.history[: index + 1], now.domain_history[: index + 1])
            sites = sorted(roster.nodes.keys() & roster.holders_of(index, task.cells[-1]))
            missing = [(subset, site) for site in sites for subset in self.log.missing(index, site)]
            for subset, asked in _batches(missing, together=federation.masked):
                late = request.model_copy(update={"classes": len(task.classes), "part": subset})
                self._add(late, federation, asked, task)
                for site in federation.answered:
                    say(f"{site} has added what it owed of its sums for task {index + 1}.")

    def _add(
        self, request: Moments, federation: Federation, to: list[str] | None = None, earlier: Task | None = None
    ) -> Gaussians:
        """Ask these sites, or all, for their sums of this task or an earlier one, and add those to the Gaussians."""
        task = earlier or federation.task
        if request.combine:
            gaussians = self._with_total(request, federation.total(request, to, task=earlier), task, federation)
        else:
            for site, moments in federation.each(request, to, task=earlier).items():
                self._count(request, moments)
                self.state.store_site(site, self._updated(self.state.of_site(site), moments, task))
            gaussians = self.state.pooled()
        self.state.gaussians = gaussians
        if self.log:
            stage, asked = federation.roster.delivery.envelope.stage, to or federation.roster.holders
            self.log.record(stage, task.index, request.part, asked, federation.answered)
        return gaussians

    def _with_total(self, request: Moments, moments: Tensors, task: Task, federation: Federation) -> Gaussians:
        stored = self.state.gaussians
        if not moments:
            assert stored
            return stored
        self._count(request, moments)
        if isinstance(request, NoisyMoments):
            noisy_contributions = set(federation.answered.values()) - federation.defence.excluded(task)
            deviation = OFF_DIAGONAL * request.deviation(self.settings)
            for contribution in noisy_contributions:
                group = [site for site, name in federation.answered.items() if name == contribution]
                self.state.noise_variance += federation.roster.noise_in(group) * deviation**2
            moments["counts"].clamp_(min=1)
        return self._updated(stored, moments, task)

    def _count(self, request: Moments, moments: Tensors) -> None:
        self.added += max(0, round(moments["counts"].sum().item()))
        if request.tallied and request.part != "aside":
            self.tally.update(offered=round(moments["offered"].item()), aside=round(moments["aside"].item()))
            self.tally.update(summed=round(moments["counts"].sum().item()))

    def _updated(self, stored: Gaussians | None, moments: Tensors, task: Task) -> Gaussians:
        """Return the stored Gaussians, moved by the features' drift, and pooled with those of a task's moments."""
        for name in ("counts", "sums"):  # From a row for each of the task's classes to one for every class so far.
            rows = moments[name].new_zeros(len(task.names), *moments[name].shape[1:])
            moments[name] = rows.index_copy_(0, torch.tensor(task.classes), moments[name])
        if stored is None:
            return gaussian.gaussians_of(moments)
        if "cross" in moments and moments["counts"].any():
            stored = gaussian.move(stored, gaussian.fit_drift(moments, ridge=self.options.drift_ridge))
        return merged(stored, gaussian.gaussians_of(moments))

    def _require_classes(self, gaussians: Gaussians, task: Task, roster: Roster) -> None:
        """Warn of the task's classes that have no images, and stop if no class has any."""
        retired = self.run_state.values.get(RETIRED, ())
        counts = zip(task.names, gaussians.counts, strict=True)
        own = set(task.history[-1]).difference(retired)
        if lacking := [name for name, count in counts if not count and name in own]:
            named = some_of(list(map(repr, lacking)))
            if not gaussians.counts.any():
                raise InputError(roster.too_few(self.options.minimum_count, named))
            warn(roster.too_few(self.options.minimum_count, named, ", so the model never predicts them"))

    def _published(self, solved: Classifier, gaussians: Gaussians) -> Classifier:
        """Return the discriminant, with what it takes to notice a batch of pictures that are unlike the known ones."""
        gaussians = self._usable(gaussians)
        solved.variation = Variation(gaussians.means, *gaussian.main_directions(gaussians)).to(solved.head.weight)
        return self._discriminant(solved, gaussians)

    def _usable(self, gaussians: Gaussians) -> Gaussians:
        """Return the Gaussians without their noise and without the dropped classes."""
        if variance := self.state.noise_variance:
            gaussians = gaussian.denoised(gaussians, deviation=math.sqrt(variance))
        for label in self.state.dropped:
            gaussians = gaussian.without(gaussians, label=label)
        return gaussians

    def _discriminant(self, solved: Classifier, gaussians: Gaussians) -> Classifier:
        """Put the Gaussians' discriminant on the feature extractor."""
        amount = self.options.shrinkage
        if amount == "auto":
            amount = shrinkage.chosen(self.state.expected_errors)
        solved.head.assign(*self._solved(gaussians, amount))
        centres = gaussians.means[:, : cast(Descriptor, solved.backbone).novelty_width]
        solved.head.centres = centres.to(solved.head.weight).contiguous()
        return solved

    def _try_shrinkages(self, fitted: Gaussians, aside: Gaussians) -> None:
        """Add each candidate's expected errors on the images that were set aside. Their sums are all that it takes."""
        errors = (shrinkage.expected_errors(*self._solved(fitted, each), aside) for each in shrinkage.CANDIDATES)
        self.state.expected_errors = list(map(add, self.state.expected_errors, errors))

    def _solved(self, gaussians: Gaussians, amount: float) -> tuple[Tensor, Tensor]:
        standardised = self.state.descriptor["descriptor"] == "layers"
        return gaussian.discriminant(gaussians, shrinkage=amount, cosine=self.options.cosine, standardised=standardised)


def _batches(missing: list[tuple[str, str]], *, together: bool) -> list[tuple[str, list[str]]]:
    """Return each subset that is missing with the sites to ask for it: all at once, or one at a time."""
    if not together:
        return [(subset, [site]) for subset, site in missing]
    return [(subset, [site for each, site in missing if each == subset]) for subset in dict(missing)]
