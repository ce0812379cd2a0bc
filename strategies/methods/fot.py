"""Federated Orthogonal Training (Bakman et al., ICLR 2024) on the server."""

import math
from collections.abc import Iterator, Mapping
from functools import partial

import torch
from pydantic import BaseModel, PositiveInt
from torch import Tensor

from can_flower.config import Count, Positive, Settings, Share, Weight
from can_flower.errors import UnsupportedError
from can_flower.messages import PASS, Bundle, Payload
from can_flower.methods.fot import extend_basis, project_out, protected_layers
from strategies.continual import ContinualStrategy
from strategies.replies import Update, check_tensors
from strategies.sites import Exchange

Piece = dict[str, int]
"""For some layers, how many columns of their sketch one message carries."""


class Sketched(BaseModel):
    examples: PositiveInt
    outside: dict[str, Share]


def pieces(sizes: Mapping[str, int], factor: float, numbers: int) -> Iterator[Piece]:
    """Cut the sketches, each d × ⌈factor·d⌉, by columns into messages of at most so many numbers, or one column."""
    piece, room = Piece(), numbers
    for name, size in sizes.items():
        left = math.ceil(factor * size)
        while left:
            if piece and room < size:
                yield piece
                piece, room = Piece(), numbers
            piece[name] = min(left, max(1, room // size))
            left, room = left - piece[name], room - piece[name] * size
    yield piece


class FotStrategy(ContinualStrategy):
    class Options(ContinualStrategy.Options):
        threshold: Share = 0.87
        threshold_step: Weight = 0.001
        sketch_factor: Positive = 1
        message_megabytes: Count = 64

    options: Options

    @classmethod
    def adapt_settings(cls, settings: Settings) -> Settings:
        if settings.model.frozen:
            raise UnsupportedError("fot protects the backbone's layers, and with model.frozen there is none to train.")
        return settings

    def combine(self, updates: dict[str, Update]) -> dict[str, Tensor]:
        """Project the mean update. What that cannot protect, such as BatchNorm, stays as the first task left it."""
        mean = super().combine(updates)
        if not self.task.index:
            return mean
        weights = {name: each.cpu() for name, each in self.model.state_dict().items()}
        for name, basis in self.state.bundles["bases"].tensors().items():
            update = project_out((mean[name] - weights[name]).flatten(1), basis)
            weights[name] = weights[name] + update.view(weights[name].shape)
        return weights | {name: mean[name] for name in ("head.weight", "head.bias")}

    def after_task(self) -> None:
        sizes = {name: layer.weight[0].numel() for name, layer in protected_layers(self.model.backbone).items()}
        self.state.bundles.setdefault("bases", Bundle.of({name: torch.empty(size, 0) for name, size in sizes.items()}))
        bases, grams, outside = self.state.bundles["bases"].tensors(), dict[str, Tensor](), dict[str, float]()
        for number, piece in enumerate(
            pieces(sizes, self.options.sketch_factor, self.options.message_megabytes * 2**18)
        ):
            shapes = {name: (sizes[name], columns) for name, columns in piece.items()}
            request = Payload({"columns": piece, PASS: number}, {"bases": self.state.bundles["bases"]})
            answers = self.ask_all(Exchange("sketch", partial(_read_sketch, shapes), required=True), request).values()
            examples = sum(report.examples for report, _ in answers)
            for name in piece:
                total = torch.stack([sketches[name] for _, sketches in answers]).sum(0).to(self.compute.device)
                grams[name] = grams.get(name, 0) + (total @ total.T).cpu()
                outside[name] = sum(report.outside[name] * report.examples for report, _ in answers) / examples
        threshold = min(1, self.options.threshold + self.task.index * self.options.threshold_step)
        bases = {name: extend_basis(basis, grams[name], outside[name], threshold) for name, basis in bases.items()}
        self.state.bundles["bases"] = Bundle.of(bases)
        self.record("protected_share", {name: basis.shape[1] / len(basis) for name, basis in bases.items()})


def _read_sketch(shapes: Mapping[str, tuple[int, ...]], reply: Payload) -> tuple[Sketched, dict[str, Tensor]]:
    report, sketches = Sketched.model_validate(reply.values), reply.bundles["sketches"].tensors()
    check_tensors(sketches, shapes)
    if report.outside.keys() != shapes.keys():
        raise ValueError("its ratios are not for the layers that it was asked about")
    return report, sketches
