"""The training loop and inference. Neither waits for the device between steps."""

import math
from collections.abc import Callable, Iterable
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim.sgd import sgd

from can_flower.config import TrainingSettings
from can_flower.data.images import Batch, ImageSet
from can_flower.models.backbones import input_side
from can_flower.training import muon
from can_flower.training.compute import Compute
from can_flower.training.graphs import Graphed


def learning_rate(training: TrainingSettings, finished_rounds: int, task: int = 0) -> float:
    """Return the learning rate of a round. The schedule starts again with each task."""
    return _scheduled(training, finished_rounds) * (training.later_lr if task else 1)


def _scheduled(training: TrainingSettings, finished_rounds: int) -> float:
    if training.schedule == "constant":
        return training.lr
    if training.schedule == "steps":
        return training.lr * 0.1 ** sum(finished_rounds >= point * training.rounds for point in (0.5, 0.75))
    floor = min(training.final_lr, training.lr)
    return floor + (training.lr - floor) * (1 + math.cos(math.pi * finished_rounds / training.rounds)) / 2


def train(
    model: nn.Module, loss: Callable[[Batch], Tensor], batches: Iterable[Batch], lr: float, compute: Compute
) -> float:
    """Take one SGD step per batch, starting without momentum, and return the mean loss.

    With ``training.muon_lr``, the convolutions take Muon's steps instead, at a rate in proportion to ``lr``.

    This calls torch's functional SGD, because building a ``torch.optim.SGD`` imports
    the compiler stack, which costs each new process seconds.
    """
    training = compute.training
    rule: dict[str, Any] = {"lr": lr, "momentum": training.momentum, "weight_decay": training.weight_decay}
    rule |= {"dampening": 0, "nesterov": False, "maximize": False}
    model.train().zero_grad()  # A step that ran out of memory may have left gradients in a model that is kept warm.
    momenta: dict[Tensor, Tensor] = {each: torch.zeros_like(each) for each in model.parameters() if each.requires_grad}
    filters = set(muon.filters_of(model) if training.muon_lr else ())
    muon_lr, dtype = lr * training.muon_lr / training.lr, torch.bfloat16 if compute.bfloat16 else torch.float32

    def step(batch: Batch) -> tuple[Tensor]:
        with compute.autocast():
            value = loss(batch)
        value.backward()
        parameters = [each for each in momenta if each.grad is not None]
        with torch.no_grad():
            if training.clip:
                nn.utils.clip_grad_norm_(parameters, training.clip, foreach=True)
            for each in parameters:
                if each in filters:
                    muon.step(each, cast(Tensor, each.grad), momenta[each], muon_lr, dtype)
            others = [each for each in parameters if each not in filters]
            gradients: list[Any] = [each.grad for each in others]
            buffers: list[Tensor | None] = [momenta[each] if training.momentum else None for each in others]
            sgd(others, gradients, buffers, foreach=not training.fused, fused=training.fused, **rule)
        for each in parameters:
            each.grad = None
        return (value.detach(),)

    graphed = Graphed(lambda *parts: step(Batch(*parts)), compute) if compute.graphs else None
    total = torch.zeros((), device=compute.device)
    steps = 0
    for batch in batches:
        (value,) = graphed(*batch) if graphed else step(batch)
        total += value
        steps += 1
    return total.item() / max(steps, 1)


def correct_by_class(model: nn.Module, images: ImageSet, classes: int) -> tuple[list[int], list[int]]:
    """Return, for each class, how many images the model gets right and how many there are."""
    right = images.labels[outputs(model, images).argmax(1) == images.labels]
    return right.bincount(minlength=classes).tolist(), images.class_counts(classes).tolist()


@torch.no_grad()
def outputs(model: nn.Module, images: ImageSet) -> Tensor:
    """Return a model's output for each image, in order. There must be at least one."""
    model.eval()
    side = input_side(model)
    most = images.inference_size(side)
    return torch.cat([at_fixed_length(model, batch.images, most, images.compute) for batch in images.in_order(side)])


def at_fixed_length(model: nn.Module, images: Tensor, most: int, compute: Compute) -> Tensor:
    """Run a model in evaluation mode on a batch, padded with blank images to a length that cuDNN knows."""
    added = compute.batch_length(len(images), most) - len(images)
    return model(functional.pad(images, (0, 0, 0, 0, 0, 0, 0, added)))[:-added] if added else model(images)


def descend(optimiser: torch.optim.Optimizer, loss: Tensor) -> Tensor:
    """Take one step of a method's own optimiser. Other parameters that the loss depends on get no gradient."""
    parameters = [each for group in optimiser.param_groups for each in group["params"]]
    loss.backward(inputs=parameters)
    optimiser.step()
    optimiser.zero_grad()
    return loss.detach()
