"""GLFC (Dong et al., CVPR 2022) on the server, which is also its proxy: it picks the sites' teacher."""

import torch

from can_flower.config import Count
from can_flower.console import track
from can_flower.messages import MODEL, TEACHER, Bundle, Payload, Tensors
from can_flower.messages.training import End
from can_flower.methods import glfc
from can_flower.models.classifier import Classifier, freeze
from strategies.continual import ContinualStrategy
from strategies.federation.totals import Totals
from strategies.teacher import teacher_and


class GlfcStrategy(ContinualStrategy):
    class Options(ContinualStrategy.Options):
        rebuild_steps: Count = 250
        """L-BFGS steps that rebuild each image."""
        rebuild_kept: Count = 20
        """How many of the last iterates join the set on which the teacher is chosen."""

    def before_task(self) -> None:
        """Rebuild one image for each class at each site, to score this task's global models on.

        This stays on the CPU: the network is tiny, and L-BFGS would wait for a GPU many times in each step.
        """
        size = self.settings.data.image_size
        network = glfc.encoder(size, len(self.task.names))
        shared = Bundle.of(network.state_dict())
        answers = self.sites.each(glfc.Prototypes(classes=len(self.task.classes), encoder=shared))
        gradients = [row for answer in answers.values() for row in answer["gradients"]]
        images = []
        labels = []
        for gradient in track(gradients, "Rebuilding"):
            images.append(glfc.rebuild(network, gradient, size, self.options.rebuild_steps, self.options.rebuild_kept))
            labels.append(glfc.label_of(network, gradient).repeat(len(images[-1])))
        if images:
            self.state.bundles["monitor"] = Bundle.of({"images": torch.cat(images), "labels": torch.cat(labels)})
        self.state.values["best_score"] = 0

    def payload(self, site: str) -> Payload:
        return teacher_and(self)

    def next_weights(self, totals: Totals) -> Tensors:
        """Return the mean, and keep it as the next teacher if it scores no worse than the task's best so far."""
        weights = totals.mean(MODEL)
        candidate = Classifier(self.settings).load(weights)
        score = self._score(freeze(candidate, self.compute))
        if score >= self.state.values["best_score"]:
            self.state.values["best_score"] = score
            self.state.bundles["best"] = candidate.pack(self.settings.federation.transport)
        return weights

    def after_task(self) -> None:
        self.sites.each(End())
        self.state.bundles[TEACHER] = self.state.bundles.pop("best")
        self.state.bundles.pop("monitor", None)

    def _score(self, model: Classifier) -> int:
        """Return how many of the rebuilt images a model classifies correctly."""
        if "monitor" not in self.state.bundles:
            return 0
        images, labels = (each.to(self.compute.device) for each in self.state.bundles["monitor"].tensors().values())
        predictions = torch.cat([model(chunk).argmax(1) for chunk in images.split(256)])
        return int((predictions == labels).sum())
