"""Re-Fed (Li et al., CVPR 2024): a personal model scores the images, and the site keeps the best."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from can_flower.config import Count
from can_flower.messages import Payload, Tensors, prefixed, under
from can_flower.messages.exchange import answers
from can_flower.messages.training import End
from can_flower.models.backbones import input_side
from can_flower.training.transfers import move_all
from client_app.learners.base import Learner
from client_app.learners.parts.memory import MemoryOptions, remember_best, with_memory

GRADIENT_NUMBERS = {"cpu": 2**23, "cuda": 2**28}
"""Each image has a gradient as large as the model, so only so many numbers are computed at once."""


def pull_strength(balance: float) -> float:
    """Return q = (1 − λ)/(2λ), the personal model's pull towards the global one (survey, Eq. 59)."""
    return (1 - balance) / (2 * balance)


def importance(squared_norms: list[Tensor]) -> Tensor:
    """Return Σ G_p / p over the passes p = 1, 2, ... (survey, Eq. 60)."""
    return torch.stack([norms / number for number, norms in enumerate(squared_norms, start=1)]).sum(0)


class ReFedLearner(Learner):
    class Options(MemoryOptions):
        balance: Annotated[float, Field(gt=0, lt=1)] = 0.5
        """λ. Nearer to 1, the personal model is pulled less towards the global one."""
        passes: Count = 5
        """Steps of the personal model over which the images are scored."""

    training_images = with_memory

    def train(self) -> Payload:
        reply = super().train()
        self.state |= prefixed(f"local/{self.task.index}/", dict(self.model.named_parameters()))
        return reply

    @answers(End)
    def end_task(self, request: End) -> None:
        """Score the images by their gradient norms under a personal model, and keep the best.

        The personal model starts from the site's last local one of this task, or else from the global one.
        """
        shared = {name: each.detach() for name, each in self.model.eval().named_parameters() if each.requires_grad}
        local = move_all(under(f"local/{self.task.index}/", self.state), self.job.compute.device)
        personal = {name: local.get(name, each).to(each) for name, each in shared.items()}
        lr = self.settings.training.lr
        pull = pull_strength(self.options.balance)
        history = []
        for _ in range(self.options.passes):
            norms, mean = self.gradients(personal)
            history.append(norms)
            personal = {name: own - lr * (mean[name] + pull * (own - shared[name])) for name, own in personal.items()}
        self.drop_state("local/")
        remember_best(self, importance(history), self.options.buffer_size)

    def gradients(self, weights: Tensors) -> tuple[Tensor, Tensors]:
        """Return each image's squared gradient norm at these weights, and the mean gradient."""

        def loss(weights: Tensors, image: Tensor, label: Tensor) -> Tensor:
            return functional.cross_entropy(torch.func.functional_call(self.model, weights, image[None]), label[None])

        by_image = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0, 0))
        numbers = sum(each.numel() for each in weights.values())
        size = max(1, GRADIENT_NUMBERS[self.job.compute.device.type] // numbers)
        norms = []
        total = {name: torch.zeros_like(each) for name, each in weights.items()}
        for batch in self.data.in_order(input_side(self.model)):
            for images, labels in zip(batch.images.split(size), batch.labels.split(size), strict=True):
                gradients = by_image(weights, images, labels)
                norms.append(torch.stack([each.flatten(1).norm(dim=1) for each in gradients.values()]).square().sum(0))
                for name, each in gradients.items():
                    total[name] += each.sum(0)
        return torch.cat(norms), {name: each / len(self.data) for name, each in total.items()}
