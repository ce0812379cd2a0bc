"""FOT at a site: plain training, and at a task's end sketches of each layer's inputs."""

import copy
from functools import partial

import torch
from torch import Tensor, nn

from can_flower.data.images import Batch
from can_flower.messages import Payload, Tensors
from can_flower.messages.exchange import answers
from can_flower.methods.fot import InputSketch, input_rows, project_out, protected_layers
from can_flower.models.backbones import input_side
from client_app.learners.base import Learner

NUMBERS_AT_ONCE = 2**24
"""A convolution's patches are many times larger than its input, so a batch is unfolded in parts."""


class FotLearner(Learner):
    def train(self) -> Payload:
        """Train for a round. After the first task, only the protected layers and the head learn."""
        if self.task.index:
            self.model = copy.deepcopy(self.model)  # The process keeps the original for other messages.
            self.model.backbone.requires_grad_(False)
            for layer in protected_layers(self.model.backbone).values():
                layer.weight.requires_grad_()
        return super().train()

    def loss(self, batch: Batch) -> Tensor:
        if self.task.index:
            self.model.backbone.eval()
        return super().loss(batch)

    @answers(InputSketch)
    @torch.no_grad()
    def sketch(self, request: InputSketch) -> Tensors:
        """Return X*·G and ‖X*‖/‖X‖ for the requested layers, under the global model."""
        job = self.job
        backbone = copy.deepcopy(self.model.backbone).eval()
        shapes = request.shapes
        layers = protected_layers(backbone)
        device = job.compute.device
        bases = {name: each.to(device) for name, each in request.bases.tensors().items() if name in shapes}
        sketches = {name: torch.zeros(shape, device=device) for name, shape in shapes.items()}
        squares = {name: torch.zeros(2, device=device) for name in shapes}

        def observe(name: str, layer: nn.Conv2d | nn.Linear, inputs: tuple[Tensor]) -> None:
            for part in inputs[0].split(max(1, NUMBERS_AT_ONCE // (9 * inputs[0][0].numel()))):
                rows = input_rows(layer, part)
                outside = project_out(rows, bases[name])
                noise = torch.randn(len(rows), shapes[name][1], generator=job.random, device=device)
                sketches[name] += outside.T @ noise
                squares[name] += torch.stack([outside.norm(), rows.norm()]).square()

        for name in shapes:
            layers[name].register_forward_pre_hook(partial(observe, name))
        for batch in self.data.in_order(input_side(backbone)):
            backbone(batch.images)
        for name, (left, whole) in squares.items():
            sketches[f"outside/{name}"] = (left / whole.clamp(min=1e-30)).sqrt().clamp(max=1).double() * len(self.data)
        return sketches | {"examples": torch.tensor(len(self.data))}
