"""The model that is served, and the one thread that runs it on the pictures of all requests together."""

import threading
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from can_flower.console import say
from can_flower.errors import InputError
from can_flower.models.predictor import Predictor
from can_flower.storage.edition import MODEL_FILE, Edition
from can_flower.storage.files import file_digest, stamp


class NoModelError(InputError):
    """There is no model to answer with yet."""


@dataclass(frozen=True)
class Served:
    """One model. A request keeps the one that it began with."""

    predictor: Predictor
    revision: str
    edition: Edition
    extractor: object
    """The same object for all models that give the same features."""


class ModelFolder:
    """Follows the model in a run or a kit. A new one that cannot be used leaves the old one in its place."""

    def __init__(self, folder: Path, load: Callable[[], Predictor], edition: Callable[[], Edition]) -> None:
        self.folder, self._load, self._edition = folder, load, edition
        self.served: Served | None = None
        self._stamps: object = None
        self._loaded: object = None
        """The stamp of the model file that is served."""

    def current(self) -> Served:
        if not self.served:
            raise NoModelError("This site has no model yet. It arrives when a run has finished.")
        return self.served

    def follow(self) -> None:
        """Take up the folder's model if any of its files has changed, or raise ``InputError``."""
        stamps = [stamp(path) for path in (self.folder / MODEL_FILE, *sorted(self.folder.glob("*.json")))]
        if stamps == self._stamps or not stamps[0]:
            return
        self._stamps, old, edition = stamps, self.served, self._edition()
        if old and stamps[0] == self._loaded:
            self.served = old if edition == old.edition else replace(old, edition=edition)
            return
        revision, predictor = file_digest(self.folder / MODEL_FILE), self._load()
        if stamp(self.folder / MODEL_FILE) != stamps[0]:  # It was replaced between the two readings.
            return self.follow()
        extractor = old.extractor if old and _extract_alike(old.predictor, predictor) else object()
        self.served, self._loaded = Served(predictor, revision, edition, extractor), stamps[0]
        say(f"Serving the model {revision[:12]}, with {len(predictor.classes):,} classes.")


@dataclass
class Job:
    predictor: Predictor
    pixels: Sequence[np.ndarray]
    features: Future[Tensor] = field(default_factory=Future)


class Batcher:
    """Runs all the jobs that wait as one batch. Work in the background goes on only while no request waits."""

    def __init__(self) -> None:
        self._requests, self._background = deque[Job](), deque[Job]()
        self._arrival = threading.Condition()
        threading.Thread(target=self._work, daemon=True).start()

    def features(self, predictor: Predictor, pixels: Sequence[np.ndarray], *, urgent: bool = True) -> Tensor:
        """Return the features of decoded pictures, once they have had their turn."""
        job = Job(predictor, pixels)
        with self._arrival:
            (self._requests if urgent else self._background).append(job)
            self._arrival.notify()
        return job.features.result()

    def _work(self) -> None:
        while True:
            jobs = self._next_batch()
            try:
                features = jobs[0].predictor.features([pixels for job in jobs for pixels in job.pixels])
            except Exception as error:
                for job in jobs:
                    job.features.set_exception(error)
            else:
                for job, own in zip(jobs, features.split([len(job.pixels) for job in jobs]), strict=True):
                    job.features.set_result(own)

    def _next_batch(self) -> list[Job]:
        """Wait for a job, and take with it those after it that are for the same model and fit the batch."""
        with self._arrival:
            self._arrival.wait_for(lambda: self._requests or self._background)
            queue = self._requests or self._background
            jobs = [queue.popleft()]
            room = jobs[0].predictor.batch_size - len(jobs[0].pixels)
            while queue and queue[0].predictor is jobs[0].predictor and len(queue[0].pixels) <= room:
                jobs.append(queue.popleft())
                room -= len(jobs[-1].pixels)
            return jobs


def _extract_alike(old: Predictor, new: Predictor) -> bool:
    """Return whether two models read a picture alike and have the same backbone."""
    readings = [(each.image_size, each.bits, each.model.descriptor, each.scale.tolist()) for each in (old, new)]
    first, second = (each.model.backbone.state_dict() for each in (old, new))
    same_parts = readings[0] == readings[1] and first.keys() == second.keys()
    return same_parts and all(torch.equal(each, second[name]) for name, each in first.items())
