"""FOT at a site: plain training, and at a task's end sketches of each layer's inputs."""

import copy
from functools import partial

import torch
from torch import Tensor, nn

from can_flower.data.images import Batch
from can_flower.messages import Bundle, Payload
from can_flower.methods.fot import input_rows, project_out, protected_layers
from client_app.learners.base import Learner

NUMBERS_AT_ONCE = 2**24
"""A convolution's patches are many times larger than its input, so a batch is unfolded in parts."""


class FotLearner(Learner):
    def train(self) -> Payload:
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

    @torch.no_grad()
    def answer_sketch(self) -> Payload:
        """X*·G and ‖X*‖/‖X‖ for the layers that were asked about, under the global model."""
        job, backbone = self.job, copy.deepcopy(self.model.backbone).eval()
        columns, layers, device = job.request.values["columns"], protected_layers(backbone), job.compute.device
        bases = {
            name: each.to(device) for name, each in job.request.bundles["bases"].tensors().items() if name in columns
        }
        sketches = {name: torch.zeros(len(bases[name]), count, device=device) for name, count in columns.items()}
        squares = {name: torch.zeros(2, device=device) for name in columns}

        def observe(name: str, layer: nn.Conv2d | nn.Linear, inputs: tuple[Tensor]) -> None:
            for part in inputs[0].split(max(1, NUMBERS_AT_ONCE // (9 * inputs[0][0].numel()))):
                rows = input_rows(layer, part)
                outside = project_out(rows, bases[name])
                sketches[name] += outside.T @ torch.randn(len(rows), columns[name], generator=job.random, device=device)
                squares[name] += torch.stack([outside.norm(), rows.norm()]).square()

        for name in columns:
            layers[name].register_forward_pre_hook(partial(observe, name))
        for batch in self.data.in_order():
            backbone(batch.images)
        ratios = {
            name: min(1, (left / whole.clamp(min=1e-30)).sqrt().item()) for name, (left, whole) in squares.items()
        }
        return Payload({"examples": len(self.data), "outside": ratios}, {"sketches": Bundle.of(sketches)})
