"""Scoring a run's model after each task. This is the only code of a run that opens test images."""

from collections.abc import Container, Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor

from can_flower.config import DataSettings, Preprocessing, Settings
from can_flower.console import say, warn
from can_flower.data import sources
from can_flower.data.class_names import Naming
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
    """How one model has scored."""

    tally: Tensor
    """As ``scoring.Scores`` has it."""
    checksums: list[int]
    by_site: dict[str, Tensor]
    """The tally of each site that has images of its own."""
    evaluation: dict[str, Any] | None


class Accuracies(NamedTuple):
    by_task: list[float | None]
    overall: float | None = None
    top_k: float | None = None
    given_task: float | None = None


class Evaluator:
    """Scores on the server's test images, or has the sites score the images that they hold out."""

    def __init__(self, run: RunDirectory, settings: Settings, compute: Compute) -> None:
        """Open the test images of the stage with these settings, and of the run's finished stages."""
        self.data, self.compute = settings.data, compute
        self.top_k = settings.report.top_k
        self.tests: dict[str, dict[Cell, Dataset]] = {}
        """For each site, the newest dataset that has images of each cell."""
        self._opened: list[tuple[str, Dataset]] = []
        """Each site's test images under their own labels, the newest first."""
        self._backbone = ""
        self._features: dict[str, dict[Cell, scoring.CellFeatures]] = {}
        if self.data.holdout:
            return
        stages = [*(stage.settings for stage in run.finished_stages), settings]
        seen, naming = [], run.manifest.naming(settings)
        preprocessing = dict(Preprocessing.pick(dict(settings.data)))  # A new backbone may have brought its own.
        for index, stage in reversed(list(enumerate(stages))):
            if place_of(stage) not in seen:
                seen.append(place_of(stage))
                try:
                    self._open(naming.reading(stage.data.model_copy(update=preprocessing)), run, index)
                except InputError as error:
                    if len(seen) == 1:
                        raise
                    warn(f"Earlier tasks are scored only where other test images exist: {error}")
        self.name_classes(naming)

    def name_classes(self, naming: Naming) -> None:
        """Sort the test images into the run's classes. Call it again once a stage has added some."""
        self.tests = {}
        for site, labelled in self._opened:
            dataset = labelled.renamed(naming.names_of(labelled.names))
            self.tests[site] = dict.fromkeys(dataset.cells, dataset) | self.tests.get(site, {})

    @property
    def classes(self) -> list[str]:
        return [name for cells in self.tests.values() for _, name in cells]

    def scoring_fraction(self, *, simulated: bool) -> float:
        """Return ``data.holdout``. If it is not set, only deployed sites hold images out, for want of test images."""
        if self.data.holdout is not None:
            return self.data.holdout
        return 0 if simulated or self.tests else DEPLOYED_HOLDOUT

    def source(self, sites: Federation) -> str | None:
        """Return which images the run is scored on, as results.json names them."""
        if self.scoring_fraction(simulated=sites.roster.simulated):
            return "held-out"
        return "test" if self.tests else None

    def outcome(self, model: Classifier, task: Task, sites: Federation) -> Outcome:
        """Score the model on every task so far."""
        if self.source(sites) == "held-out":
            return score_at_sites(model, task, sites)
        return self._score_test_images(model, task)

    def accuracy_alone(self, predictor: Predictor, task: Task, site: str) -> float | None:
        """Score a model that may lack some of the task's classes, on the site's test images or else the shared ones."""
        model, right, images = freeze(predictor.model, self.compute), 0, 0
        labels = {name: label for label, name in enumerate(predictor.classes)}
        for (_, name), part in self._images(site if site in self.tests else SHARED, chain(*task.cells)):
            right += int((outputs(model, part).argmax(1) == labels.get(name, -1)).sum())
            images += len(part)
        return 100 * right / images if images else None

    def _open(self, data: DataSettings, run: RunDirectory, stage: int) -> None:
        for site, own in (site_folders(data) if data.site_folders else {SHARED: data}).items():
            cache, shared = run.cache / f"test-{stage}" / site, run.cache / "train" / site
            if not (dataset := sources.load(own, "test", cache, thumbnails=shared)):
                continue
            for line in dataset.understood:
                say(line)
            for note in (*(f"skipped {note}" for note in dataset.notes), *dataset.warnings):
                warn(note)
            if len(dataset.labels):
                self._opened.append((site, dataset))

    def _images(self, site: str, cells: Iterable[Cell]) -> Iterator[tuple[Cell, ImageSet]]:
        """Yield each cell's test images, one cell at a time, since a GPU gets a copy of them."""
        for cell in dict.fromkeys(cells):
            if newest := self.tests.get(site, {}).get(cell):
                yield cell, newest.select(newest.cells[cell], newest.labels, self.data, self.compute)

    def _score_test_images(self, model: Classifier, task: Task) -> Outcome:
        """Score on the server. The images' features are kept for as long as the backbone stays the same."""
        if (digest := Bundle.of(model.backbone.state_dict()).digest) != self._backbone:
            self._backbone, self._features = digest, {}
        frozen, scores = freeze(model, self.compute), {}
        for site in self.tests:
            features = self._features.setdefault(site, {})
            for cell, images in self._images(site, (cell for cell in chain(*task.cells) if cell not in features)):
                features[cell] = scoring.extract_features(frozen, images)
            scores[site] = scoring.score(features, frozen.head, frozen.probabilities, task, self.top_k)
        if not scores:
            return _empty_outcome(task)
        tallies, checksums, predictions = zip(*scores.values(), strict=True)
        by_site = {site: each.tally for site, each in scores.items() if site != SHARED}
        evaluation = classification.summary(classification.joined(predictions), task.names)
        return Outcome(torch.stack(tallies).sum(0), torch.stack(checksums).sum(0).tolist(), by_site, evaluation)


def score_at_sites(model: Classifier, task: Task, sites: Federation) -> Outcome:
    """Have the sites score the model on every task so far, and add up their counts."""
    sites.roster.refresh()
    by_site: dict[str, Tensor] = {}

    def note_tally(contribution: Contribution) -> None:
        # The partitions of one source hold out images in common, so none are a site's own.
        if len(contribution.sites) == 1 and sites.roster.kind.own_images:
            by_site[contribution.name] = contribution.answer["tally"]

    request = Hits.about(model, task, minimum_count=sites.minimum_scored)
    totals = sites.total(request, list(sites.roster.nodes), observe=note_tally)
    if not totals:
        return _empty_outcome(task)
    by_class = "confusion" in totals and totals["confusion"].any()
    evaluation = classification.summary_of_sums(totals, task.names) if by_class else None
    return Outcome(totals["tally"], totals["checksums"].tolist(), by_site, evaluation)


def accuracies_of(tally: Tensor, emptied: Container[int] = ()) -> Accuracies:
    """Return a tally's accuracies. Those over all tasks need images of each task that no edit has ``emptied``."""
    counts, correct, in_top_k, in_task = tally.tolist()
    tasks = tally.shape[1] - 1
    by_task = [metrics.accuracy(correct, counts, [index]) for index in range(tasks)]
    if any(figure is None and index not in emptied for index, figure in enumerate(by_task)):
        return Accuracies(by_task)
    overall, top_k = (metrics.accuracy(hits, counts, [tasks]) for hits in (correct, in_top_k))
    return Accuracies(by_task, overall, top_k, metrics.accuracy(in_task, counts, range(tasks)))


def emptied_tasks(task: Task, retired: Iterable[str]) -> list[int]:
    """Return the tasks so far whose classes have all been taken out of the model by edits."""
    gone = set(retired)
    return [index for index, names in enumerate(task.history) if gone.issuperset(names)]


def accuracy_of(tally: Tensor) -> float | None:
    """Return the accuracy on all images of a tally, even if some task has none."""
    return metrics.accuracy(tally[1].tolist(), tally[0].tolist(), [-1])


def _empty_outcome(task: Task) -> Outcome:
    return Outcome(torch.zeros(4, task.index + 2, dtype=torch.long), [0] * (task.index + 1), {}, None)
