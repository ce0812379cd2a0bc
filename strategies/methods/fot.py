"""Federated Orthogonal Training (Bakman et al., ICLR 2024) on the server."""

import math
from collections.abc import Iterator, Mapping

import torch

from can_flower.config import Count, Positive, Share, Weight
from can_flower.messages import MODEL, Bundle, Tensors
from can_flower.methods.fot import InputSketch, extend_basis, project_out, protected_layers
from strategies.continual import ContinualStrategy
from strategies.federation.totals import Totals

Piece = dict[str, int]
"""For some layers, how many columns of their sketch one message carries."""


def pieces(sizes: Mapping[str, int], factor: float, numbers: int) -> Iterator[Piece]:
    """Cut the sketches, each d × ⌈factor·d⌉, by columns into messages of at most so many numbers, or one column."""
    piece = Piece()
    room = numbers
    for name, size in sizes.items():
        left = math.ceil(factor * size)
        while left:
            if piece and room < size:
                yield piece
                piece = Piece()
                room = numbers
            piece[name] = min(left, max(1, room // size))
            left = left - piece[name]
            room = room - piece[name] * size
    yield piece


class FotStrategy(ContinualStrategy):
    class Options(ContinualStrategy.Options):
        threshold: Share = 0.87
        """ε: the fraction of a layer's input energy to protect."""
        threshold_step: Weight = 0.001
        """Added to the threshold with each task."""
        sketch_factor: Positive = 1
        """A sketch's columns for each input dimension. At 1, a site sends 368 MB for ResNet-18; the authors take 5 for
        a ResNet."""
        message_megabytes: Count = 64
        """Sketches are split into messages of this size."""

    def next_weights(self, totals: Totals) -> Tensors:
        """Apply the mean update, projected off the protected subspace (survey, Eq. 20).

        Apart from the head, what projection cannot protect, such as BatchNorm, stays as the first task left it.
        """
        mean = totals.mean(MODEL)
        if not self.task.index:
            return mean
        weights = {name: each.cpu() for name, each in self.model.state_dict().items()}
        for name, basis in self.state.bundles["bases"].tensors().items():
            update = project_out((mean[name] - weights[name]).flatten(1), basis)
            weights[name] = weights[name] + update.view(weights[name].shape)
        return weights | {name: mean[name] for name in ("head.weight", "head.bias")}

    def after_task(self) -> None:
        """Extend each layer's protected subspace from the summed sketches of its inputs (survey, Eq. 21)."""
        sizes = {name: layer.weight[0].numel() for name, layer in protected_layers(self.model.backbone).items()}
        self.state.bundles.setdefault("bases", Bundle.of({name: torch.empty(size, 0) for name, size in sizes.items()}))
        bases = self.state.bundles["bases"].tensors()
        grams = Tensors()
        outside = dict[str, float]()
        numbers = self.options.message_megabytes * 2**18  # A number has four bytes.
        for number, piece in enumerate(pieces(sizes, self.options.sketch_factor, numbers)):
            shapes = {name: (sizes[name], columns) for name, columns in piece.items()}
            sums = self.sites.total(InputSketch(shapes=shapes, bases=self.state.bundles["bases"]), repeat=number)
            for name in piece:
                total = sums[name].to(self.compute.device)
                grams[name] = grams.get(name, 0) + (total @ total.T).cpu()
                outside[name] = min(1, sums[f"outside/{name}"].item() / sums["examples"].item())
        threshold = min(1, self.options.threshold + self.task.index * self.options.threshold_step)
        bases = {name: extend_basis(basis, grams[name], outside[name], threshold) for name, basis in bases.items()}
        self.state.bundles["bases"] = Bundle.of(bases)
        self.record("protected_share", {name: basis.shape[1] / len(basis) for name, basis in bases.items()})
