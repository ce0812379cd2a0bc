"""The only code of a run that opens test images."""

from collections.abc import Container, Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from can_flower.config import DataSettings, Settings
from can_flower.console import warn
from can_flower.data import sources
from can_flower.data.dataset import Dataset
from can_flower.data.images import ImageSet
from can_flower.data.partition import site_folders
from can_flower.data.tasks import Cell, Task
from can_flower.errors import InputError
from can_flower.evaluation import classification, metrics, scoring
from can_flower.messages import Bundle
from can_flower.messages.reports import Hits
from can_flower.models.classifier import Classifier, freeze
from can_flower.models.predictor import Predictor
from can_flower.training.compute import Compute
from can_flower.training.loop import outputs
from server_app.runs.directory import RunDirectory
from server_app.runs.state import place_of
from strategies.federation.loop import Federation
from strategies.federation.totals import Contribution

DEPLOYED_HOLDOUT = 0.1
SHARED = ""
"""Stands for the site of test images that are no one site's."""


class Outcome(NamedTuple):
    tally: Tensor
    """As ``scoring.Scores`` has it."""
    checksums: list[int]
    by_site: dict[str, Tensor]
    """The tally of each site that has images of its own."""
    evaluation: dict[str, Any] | None


def scores_of(
    totals: Tensor, emptied: Container[int] = ()
) -> tuple[list[float | None], float | None, float | None, float | None]:
    """Accuracy by task, overall, in the top k, and given the task.

    The last three need images of every task, except those that mends have ``emptied`` of classes.
    """
    (counts, correct, in_top_k, in_task), tasks = totals.tolist(), totals.shape[1] - 1
    by_task = [metrics.accuracy(correct, counts, [index]) for index in range(tasks)]
    if any(figure is None and index not in emptied for index, figure in enumerate(by_task)):
        return by_task, None, None, None
    overall, top_k = (metrics.accuracy(hits, counts, [tasks]) for hits in (correct, in_top_k))
    return by_task, overall, top_k, metrics.accuracy(in_task, counts, range(tasks))


def accuracy_of(tally: Tensor) -> float | None:
    """On whatever images there are."""
    return metrics.accuracy(tally[1].tolist(), tally[0].tolist(), [-1])


class Evaluator:
    """Scores on the server's test images, or has the sites score the images that they hold out."""

    def __init__(self, run: RunDirectory, settings: Settings, compute: Compute) -> None:
        """Open the test images of the stage with these settings, and of the run's finished stages."""
        self.data, self.compute = settings.data, compute
        self.top_k = settings.report.top_k
        self.tests: dict[str, dict[Cell, Dataset]] = {}
        """For each site, the newest collection that has images of each cell."""
        self._backbone = ""
        self._described: dict[str, dict[Cell, scoring.CellFeatures]] = {}
        if self.data.holdout:
            return
        stages = [*(stage.settings for stage in run.finished_stages), settings]
        seen = []
        for index, stage in reversed(list(enumerate(stages))):
            if place_of(stage) not in seen:
                seen.append(place_of(stage))
                try:
                    self._open(stage.data, run, index)
                except InputError as error:
                    if len(seen) == 1:
                        raise
                    warn(f"Earlier tasks are scored only where other test images exist: {error}")

    def _open(self, data: DataSettings, run: RunDirectory, stage: int) -> None:
        for site, own in (site_folders(data) if data.site_folders else {SHARED: data}).items():
            if not (collection := sources.load(own, "test", run.cache / f"test-{stage}" / site)):
                continue
            for note in (*(f"skipped {note}" for note in collection.notes), *collection.warnings):
                warn(note)
            if len(collection.labels):
                collection = collection.renamed(run.manifest.aliases)
                self.tests[site] = dict.fromkeys(collection.cells, collection) | self.tests.get(site, {})

    @property
    def classes(self) -> list[str]:
        return [name for cells in self.tests.values() for _, name in cells]

    def scoring_fraction(self, *, simulated: bool) -> float:
        """Return ``data.holdout``. If it is not set, only deployed sites hold images out, for want of test images."""
        if self.data.holdout is not None:
            return self.data.holdout
        return 0 if simulated or self.tests else DEPLOYED_HOLDOUT

    def source(self, sites: Federation) -> str | None:
        return "held-out" if self.scoring_fraction(simulated=sites.roster.simulated) else "test" if self.tests else None

    def outcome(self, model: Classifier, task: Task, sites: Federation) -> Outcome:
        return self._ask(model, task, sites) if self.source(sites) == "held-out" else self._test(model, task)

    def accuracy_alone(self, predictor: Predictor, task: Task, site: str) -> float | None:
        """Of a model that may lack some of the task's classes, on the site's test images or else the shared ones."""
        model, right, images = freeze(predictor.model, self.compute), 0, 0
        labels = {name: label for label, name in enumerate(predictor.classes)}
        for (_, name), part in self._images(site if site in self.tests else SHARED, chain(*task.cells)):
            right += int((outputs(model, part).argmax(1) == labels.get(name, -1)).sum())
            images += len(part)
        return 100 * right / images if images else None

    def _images(self, site: str, cells: Iterable[Cell]) -> Iterator[tuple[Cell, ImageSet]]:
        """Each cell once, and one at a time, since a GPU gets a copy of its images."""
        for cell in dict.fromkeys(cells):
            if newest := self.tests.get(site, {}).get(cell):
                yield cell, newest.select(newest.cells[cell], newest.labels, self.data, self.compute)

    def _test(self, model: Classifier, task: Task) -> Outcome:
        """Features are kept for as long as the backbone stays the same, which a frozen one does."""
        if (digest := Bundle.of(model.backbone.state_dict()).digest) != self._backbone:
            self._backbone, self._described = digest, {}
        frozen, scores = freeze(model, self.compute), {}
        for site in self.tests:
            described = self._described.setdefault(site, {})
            for cell, images in self._images(site, (cell for cell in chain(*task.cells) if cell not in described)):
                described[cell] = scoring.extract_features(frozen, images)
            scores[site] = scoring.score(described, frozen.head, frozen.probabilities, task, self.top_k)
        if not scores:
            return _nothing(task)
        tallies, checksums, predictions = zip(*scores.values(), strict=True)
        by_site = {site: each.tally for site, each in scores.items() if site != SHARED}
        evaluation = classification.summary(classification.joined(predictions), task.names)
        return Outcome(torch.stack(tallies).sum(0), torch.stack(checksums).sum(0).tolist(), by_site, evaluation)

    def _ask(self, model: Classifier, task: Task, sites: Federation) -> Outcome:
        sites.roster.refresh()
        by_site: dict[str, Tensor] = {}

        def note_tally(contribution: Contribution) -> None:
            if len(contribution.sites) == 1:
                by_site[contribution.name] = contribution.answer["tally"]

        totals = sites.total(Hits.about(model, task), list(sites.roster.nodes), observe=note_tally)
        if not totals:
            return _nothing(task)
        evaluation = classification.summary_of_sums(totals, task.names) if "confusion" in totals else None
        # The partitions of one source hold out images in common, so none are a site's own.
        return Outcome(
            totals["tally"], totals["checksums"].tolist(), by_site if sites.roster.kind.own_images else {}, evaluation
        )


def _nothing(task: Task) -> Outcome:
    return Outcome(torch.zeros(4, task.index + 2, dtype=torch.long), [0] * (task.index + 1), {}, None)
