"""GLFC (Dong et al., CVPR 2022) on the server, which is also its proxy: it picks the sites' teacher."""

import torch
from torch import Tensor

from can_flower.config import Count, Settings
from can_flower.console import track
from can_flower.errors import UnsupportedError
from can_flower.messages import Bundle, Payload
from can_flower.methods import glfc
from can_flower.models.classifier import Classifier, freeze
from strategies.continual import ContinualStrategy
from strategies.parts.ending import END
from strategies.replies import Update, check_tensors
from strategies.sites import Exchange


class GlfcStrategy(ContinualStrategy):
    class Options(ContinualStrategy.Options):
        rebuild_steps: Count = 250
        rebuild_kept: Count = 20

    options: Options

    @classmethod
    def adapt_settings(cls, settings: Settings) -> Settings:
        if settings.data.domains:
            raise UnsupportedError("glfc acts only when new classes arrive, so it cannot learn domains. Use `cache`.")
        return settings

    def before_task(self) -> None:
        """Rebuild one image for each class at each site, to score this task's global models on."""
        size = self.settings.data.image_size
        network = glfc.encoder(size, len(self.task.names))
        request = Payload(bundles={"encoder": Bundle.of(network.state_dict())})
        length = sum(each.numel() for each in network.parameters())

        def read(reply: Payload) -> Tensor:
            tensors = reply.bundles["gradients"].tensors()
            check_tensors(tensors, {"gradients": (min(len(tensors["gradients"]), len(self.task.classes)), length)})
            return tensors["gradients"].float().to(self.compute.device)

        gradients = [row for rows in self.ask_all(Exchange("prototypes", read), request).values() for row in rows]
        network.to(self.compute.device)
        images, labels = [], []
        for gradient in track(gradients, "Rebuilding"):
            images.append(glfc.rebuild(network, gradient, size, self.options.rebuild_steps, self.options.rebuild_kept))
            labels.append(glfc.label_of(network, gradient).repeat(len(images[-1])))
        if images:
            self.state.bundles["monitor"] = Bundle.of({"images": torch.cat(images), "labels": torch.cat(labels)})
        self.state.values["best_score"] = 0

    def payload(self, site: str) -> Payload:
        return Payload(bundles={"teacher": self.state.bundles["teacher"]} if self.task.old_count else {})

    def combine(self, updates: dict[str, Update]) -> dict[str, Tensor]:
        """Keep the task's best model. Among equals the later one wins."""
        weights = super().combine(updates)
        candidate = Classifier(self.settings).load(weights)
        if (score := self._score(freeze(candidate, self.compute))) >= self.state.values["best_score"]:
            self.state.values["best_score"] = score
            self.state.bundles["best"] = candidate.pack(self.settings.federation.transport)
        return weights

    def after_task(self) -> None:
        self.ask_all(END, Payload())
        self.state.bundles["teacher"] = self.state.bundles.pop("best")
        self.state.bundles.pop("monitor", None)

    def _score(self, model: Classifier) -> int:
        if "monitor" not in self.state.bundles:
            return 0
        images, labels = (each.to(self.compute.device) for each in self.state.bundles["monitor"].tensors().values())
        return int((torch.cat([model(chunk).argmax(1) for chunk in images.split(256)]) == labels).sum())
