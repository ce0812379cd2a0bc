"""The only code that opens test images."""

from typing import Self

import numpy as np
import torch
from pydantic import BaseModel, NonNegativeInt, model_validator
from torch import Tensor

from can_flower import metrics
from can_flower.compute import Compute
from can_flower.config import DataSettings
from can_flower.console import warn
from can_flower.data import sources
from can_flower.data.collection import Collection
from can_flower.data.tasks import Task
from can_flower.errors import InputError
from can_flower.messages import MODEL, Bundle, Payload
from can_flower.models.classifier import Classifier, freeze
from server_app.runs.directory import RunDirectory
from strategies.replies import sift
from strategies.sites import Sites

DEPLOYED_HOLDOUT = 0.1


class Tally(BaseModel):
    correct: list[NonNegativeInt]
    counts: list[NonNegativeInt]

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if any(right > count for right, count in zip(self.correct, self.counts, strict=True)):
            raise ValueError("more images are right than there are")
        return self


class Evaluator:
    """Scores on the server's test images, or has the sites score the share that they hold out."""

    def __init__(self, run: RunDirectory, compute: Compute) -> None:
        self.data, self.compute = run.manifest.settings.data, compute
        self.tests: list[Collection] = []
        self._backbone = ""
        self._features: dict[str, Tensor] = {}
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
            self.tests.append(collection)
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

    def evaluate(self, model: Classifier, task: Task, sites: Sites) -> tuple[list[float | None], float | None]:
        """The accuracy on each task so far, and on all their images. That is absent if any task's is."""
        tallies = self._ask(model, task, sites) if self.source(sites) == "held-out" else self._test(model, task)
        correct, counts = (
            [sum(getattr(tally, key)[label] for tally in tallies) for label in range(len(task.names))]
            for key in ("correct", "counts")
        )
        row = [metrics.accuracy(correct, counts, [task.labels[name] for name in names]) for names in task.history]
        return row, None if None in row else metrics.accuracy(correct, counts, range(len(task.names)))

    def _test(self, model: Classifier, task: Task) -> list[Tally]:
        """Features are kept for as long as the backbone stays the same, which a frozen one does."""
        if (digest := Bundle.of(model.backbone.state_dict()).digest) != self._backbone:
            self._backbone, self._features = digest, {}
        frozen, correct, counts = freeze(model, self.compute), [], []
        for label, name in enumerate(task.names):
            if name not in self._features:
                self._features[name] = self._describe(frozen, name)
            correct.append(int((frozen.head(self._features[name]).argmax(1) == label).sum()))
            counts.append(len(self._features[name]))
        return [Tally(correct=correct, counts=counts)]

    def _describe(self, model: Classifier, name: str) -> Tensor:
        """The features of a class's test images, from the newest data that has any."""
        for collection in self.tests:
            labels = collection.relabel({name: 0})
            if len(images := collection.select(np.flatnonzero(labels == 0), labels, self.data, self.compute)):
                return torch.cat([model.backbone(batch.images) for batch in images.in_order()])
        return torch.empty(0, model.width, device=self.compute.device)

    def _ask(self, model: Classifier, task: Task, sites: Sites) -> list[Tally]:
        def read(payload: Payload) -> Tally:
            tally = Tally.model_validate(payload.values)
            if len(tally.counts) != len(task.names):
                raise ValueError(f"{len(tally.counts)} counts for {len(task.names)} classes")
            return tally

        sites.roster.refresh()
        request = Payload({"descriptor": model.descriptor and model.descriptor.model_dump()}, {MODEL: model.pack()})
        requests = dict.fromkeys(sites.roster.nodes, request)
        return list(sift(sites.request("evaluate", requests), read, needed=0).values())
