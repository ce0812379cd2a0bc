"""GLFC at a site: exemplars by herding, gradient compensation and relation distillation."""

from functools import cached_property

import torch
from torch import Tensor
from torch.nn import functional

from can_flower.config import Count, Whole
from can_flower.data.images import Batch
from can_flower.messages import Tensors
from can_flower.messages.exchange import answers
from can_flower.messages.training import End
from can_flower.methods import glfc
from can_flower.replay.budgets import take_turns
from can_flower.training.loop import outputs
from can_flower.training.transfers import move
from client_app.learners.base import Learner
from client_app.learners.parts.memory import MemoryOptions, remember, with_memory


def compensation_weights(logits: Tensor, labels: Tensor, is_old: Tensor) -> Tensor:
    """Return each image's |σ(z_y) − 1|, divided by its group's mean: the site's old classes, or the rest."""
    gaps = (1 - logits.detach().float().gather(1, labels[:, None])[:, 0].sigmoid()).clamp(min=1e-6)
    old_mean, new_mean = ((gaps * group).sum() / group.sum().clamp(min=1) for group in (is_old, ~is_old))
    return gaps / torch.where(is_old, old_mean, new_mean)


def herd(features: Tensor, count: int) -> list[int]:
    """Pick, one at a time, the row that brings the mean of the chosen normalised features nearest to that of all."""
    features = functional.normalize(features)
    mean = features.mean(0)
    total = torch.zeros_like(features[0])
    chosen = list[Tensor]()
    taken = features.new_zeros(len(features), dtype=torch.bool)
    for number in range(1, min(count, len(features)) + 1):
        distances = ((total + features) / number - mean).norm(dim=1)
        chosen.append(distances.masked_fill(taken, torch.inf).argmin(0, keepdim=True))
        taken.index_fill_(0, chosen[-1], True)
        total += features[chosen[-1]][0]
    return torch.cat(chosen).tolist()


class GlfcLearner(Learner):
    class Options(MemoryOptions):
        buffer_size: Count = 2000
        perturbation_steps: Whole = 50
        """Steps that alter a prototype before its gradient is sent."""

    training_images = with_memory

    def loss(self, batch: Batch) -> Tensor:
        """Return the gradient compensation loss, averaged with relation distillation once there are old classes.

        Both sum over the classes, where the authors take the mean and a fifty times higher rate.
        """
        logits = self.model(batch.images).float()
        targets = functional.one_hot(batch.labels, logits.shape[1]).float()
        compensated = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(1)
        if "memory/labels" in self.state:
            compensated = compensated * compensation_weights(logits, batch.labels, self.remembered[batch.labels])
        if not self.task.old_count:
            return compensated.mean()
        old = self.frozen("teacher")(batch.images).float().sigmoid()
        relations = torch.cat([old, targets[:, old.shape[1] :]], dim=1)
        distilled = functional.binary_cross_entropy_with_logits(logits, relations, reduction="none").sum(1)
        return (compensated + distilled).mean() / 2

    @cached_property
    def remembered(self) -> Tensor:
        """For each class, whether the site has exemplars of it."""
        return move(self.state["memory/labels"].bincount(minlength=len(self.task.names)) > 0, self.job.compute.device)

    @answers(glfc.Prototypes)
    def prototypes(self, request: glfc.Prototypes) -> Tensors:
        """Return, for each of the task's classes at this site, the gradient of its most central image, perturbed."""
        data = self.job.data
        job = self.job
        network = self.load_received("encoder", glfc.encoder(job.settings.data.image_size, len(self.task.names)))
        features = outputs(self.model.backbone, data)
        labels = data.labels.unique()
        groups = [(data.labels == label).nonzero()[:, 0] for label in labels]
        central = torch.stack([rows[herd(features[rows], 1)[0]] for rows in groups])
        images = data.as_input(data.read(central))
        targets = functional.one_hot(labels, len(self.task.names)).float()
        for _ in range(self.options.perturbation_steps):
            logits = self.model(images.requires_grad_())
            loss = functional.binary_cross_entropy_with_logits(logits, targets, reduction="sum")
            images = (images - job.settings.training.lr / 10 * torch.autograd.grad(loss, images)[0]).detach()
        gradients = [glfc.gradient_of(network, image, label) for image, label in zip(images, labels, strict=True)]
        return {"gradients": torch.stack(gradients)}

    @answers(End)
    def end_task(self, request: End) -> None:
        """Keep equally many exemplars of each class. Old ones are in order of herding, so their last are dropped."""
        classes = self.data.labels.unique().tolist()
        own = set(self.job.data.labels.tolist())
        per_class = max(1, self.options.buffer_size // len(classes))
        features = outputs(self.model.backbone, self.data)
        parts = []
        for label in classes:
            rows = (self.data.labels == label).nonzero()[:, 0]
            parts.append(rows[herd(features[rows], per_class)] if label in own else rows[:per_class])
        rows = torch.cat(parts)
        order = take_turns(self.data.labels[rows].tolist(), classes)
        remember(self, rows[order[: self.options.buffer_size]])
