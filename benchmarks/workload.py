"""The work that the speed benchmark times: CAN's second task, on noise images."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from benchmarks import usual
from can_flower.config import Settings
from can_flower.data.images import ImageSet, normalisation
from can_flower.data.tasks import Task
from can_flower.messages import Payload
from can_flower.models.classifier import Classifier
from can_flower.training.compute import Compute
from client_app.learners.base import Job
from client_app.learners.methods.can import CanLearner
from server_app.settings.reading import build, read_layers

CLASSES = 5
"""In each of the two tasks."""

PLAIN = {
    **dict.fromkeys(["method.feature_weight", "method.head_weight", "method.real_distillation"], 0),
    "method.alpha_current": 0.2,
    "method.bn_momentum": 0,
    "training.logit_adjustment": False,
    "federation.weighting": "uniform",
    "federation.dirichlet": None,
    "data.classes": None,
    "data.calibration": 0,
    "tasks.count": 2,
    "report.html": False,
}
SHORT_SYNTHESIS = {"method.synthesis.warmup_rounds": 0, "method.synthesis.rounds": 3}
RESNET_ON_A_CPU = {
    "method.buffer_size": 16,
    "method.profile_steps": 1,
    "method.replay_views": 1,
    "method.synthesis.rounds": 2,
    "method.synthesis.steps": 1,
    "method.synthesis.batch_size": 16,
    "method.synthesis.reference_steps": 1,
    "federation.sites": 2,
    "training.batch_size": 16,
    "training.rounds": 2,
}


def noise(count: int, size: int, first_label: int = 0) -> tuple[np.ndarray, np.ndarray]:
    pixels = np.random.default_rng(first_label).integers(256, size=(count, size, size, 3), dtype=np.uint8)
    return pixels, first_label + np.arange(count) % CLASSES


@dataclass(frozen=True)
class Workload:
    settings: Settings
    images: int
    """At each site, in each task."""

    @classmethod
    def named(cls, model: str, device: str, **changes: object) -> "Workload":
        """A site of ``cifar100-mini`` or ``cifar100-5``. A CPU gets a far smaller share of the second."""
        preset, images, sizes = "cifar100-mini", 500, {}
        if model == "resnet18":
            preset, images, sizes = "cifar100-5", 2000, SHORT_SYNTHESIS | {"training.rounds": 4}
            if device == "cpu":
                images, sizes = 16, sizes | RESNET_ON_A_CPU
        return cls(
            build([*read_layers(preset, Path.cwd()), PLAIN | sizes | {"training.device": device} | changes]), images
        )

    def model(self, classes: int) -> Classifier:
        torch.manual_seed(classes)
        model = Classifier(self.settings)
        model.head.grow(classes)
        return model.to(self.settings.training.device).eval()

    def arrays(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """A site's images and its buffer."""
        size = self.settings.data.image_size
        return [noise(self.images, size, CLASSES), noise(self.settings.method["buffer_size"], size)]

    def pictures(self) -> tuple[usual.Pictures, usual.Pictures]:
        data, buffer = self.arrays()
        return usual.Pictures(*data, self.settings, real=True), usual.Pictures(*buffer, self.settings, real=False)

    def job(self, compute: Compute) -> Job:
        """A round for the product's learner, on the same images and weights as ``pictures`` and ``model``."""
        data, buffer = (
            ImageSet.of(torch.from_numpy(pixels), torch.from_numpy(labels), *normalisation(self.settings.data), compute)
            for pixels, labels in self.arrays()
        )
        request = Payload(bundles={"teacher": self.model(CLASSES).pack(), "buffer": buffer.pack()})
        task = Task([[str(label) for label in range(first, first + CLASSES)] for first in (0, CLASSES)])
        model, random = compute.place(self.model(2 * CLASSES)), torch.Generator(compute.device)
        return Job("site", self.settings, task, 1, request, model, data, {}, compute, random)

    def learner(self, compute: Compute) -> CanLearner:
        return CanLearner(self.job(compute))

    def write_npz(self, path: Path) -> Path:
        count, size = self.images * self.settings.federation.sites, self.settings.data.image_size
        pixels, labels = zip(noise(count, size), noise(count, size, CLASSES), strict=True)
        np.savez(path, x_train=np.concatenate(pixels), y_train=np.concatenate(labels))
        return path
