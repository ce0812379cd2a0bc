"""The only code that opens test images."""

from itertools import chain

from torch import Tensor

from can_flower import metrics
from can_flower.compute import Compute
from can_flower.config import DataSettings
from can_flower.console import warn
from can_flower.data import sources
from can_flower.data.collection import Collection
from can_flower.data.tasks import Cell, Task
from can_flower.errors import InputError
from can_flower.messages import Bundle, Payload, head_and_backbone
from can_flower.models.classifier import Classifier, freeze
from can_flower.protocol.exchanges import Hits, tally
from can_flower.training import outputs
from server_app.runs.directory import RunDirectory
from strategies.sites import Sites

DEPLOYED_HOLDOUT = 0.1


def scores_of(totals: Tensor) -> tuple[list[float | None], float | None, float | None, float | None]:
    """Accuracy by task, overall, in the top k, and given the task. The last three need images of every task."""
    (counts, correct, in_top_k, in_task), tasks = totals.tolist(), totals.shape[1] - 1
    by_task = [metrics.accuracy(correct, counts, [index]) for index in range(tasks)]
    if None in by_task:
        return by_task, None, None, None
    overall, top_k = (metrics.accuracy(hits, counts, [tasks]) for hits in (correct, in_top_k))
    return by_task, overall, top_k, metrics.accuracy(in_task, counts, range(tasks))


class Evaluator:
    """Scores on the server's test images, or has the sites score the share that they hold out."""

    def __init__(self, run: RunDirectory, compute: Compute) -> None:
        self.data, self.compute = run.manifest.settings.data, compute
        self.top_k = run.manifest.settings.report.top_k
        self.tests: list[Collection] = []
        self._backbone = ""
        self._features: dict[Cell, Tensor] = {}
        if self.data.holdout:
            return
        seen = []
        for index, stage in reversed(list(enumerate(run.manifest.stages))):
            if stage.place not in seen:
                seen.append(stage.place)
                self._open(stage.settings.data, run, index)

    def _open(self, data: DataSettings, run: RunDirectory, stage: int) -> None:
        try:
            collection = sources.load(data, "test", run.cache / f"test-{stage}")
        except InputError as error:
            if stage == len(run.manifest.stages) - 1:
                raise
            warn(f"Earlier tasks are scored only where other test images exist: {error}")
            return
        if collection and len(collection.labels):
            self.tests.append(collection.renamed(run.manifest.aliases))
        for note in collection.notes if collection else ():
            warn(f"skipped {note}")

    @property
    def classes(self) -> list[str]:
        return [name for collection in self.tests for name in collection.names]

    def holdout(self, *, simulated: bool) -> float:
        """The share that sites keep back. Unless the settings say, deployed sites do if the server has no tests."""
        if self.data.holdout is not None:
            return self.data.holdout
        return 0 if simulated or self.tests else DEPLOYED_HOLDOUT

    def source(self, sites: Sites) -> str | None:
        return "held-out" if self.holdout(simulated=sites.roster.simulated) else "test" if self.tests else None

    def tally(self, model: Classifier, task: Task, sites: Sites) -> Tensor:
        return self._ask(model, task, sites) if self.source(sites) == "held-out" else self._test(model, task)

    def _test(self, model: Classifier, task: Task) -> Tensor:
        """Features are kept for as long as the backbone stays the same, which a frozen one does."""
        if (digest := Bundle.of(model.backbone.state_dict()).digest) != self._backbone:
            self._backbone, self._features = digest, {}
        frozen = freeze(model, self.compute)
        for cell in chain(*task.cells):
            newest = next((collection for collection in self.tests if cell in collection.cells), None)
            if newest and cell not in self._features:
                images = newest.select(newest.cells[cell], newest.labels, self.data, self.compute)
                self._features[cell] = outputs(frozen.backbone, images)
        return tally({cell: frozen.head(features) for cell, features in self._features.items()}, task, self.top_k)

    def _ask(self, model: Classifier, task: Task, sites: Sites) -> Tensor:
        sites.roster.refresh()
        head, backbone = head_and_backbone(model.pack())
        question = Hits(tasks=task.index + 1, blueprint=model.blueprint, scored_backbone=backbone, scored_head=head)
        totals = sites.total(question, dict.fromkeys(sites.roster.nodes, Payload()))
        return totals["tally"] if totals else tally({}, task, self.top_k)
