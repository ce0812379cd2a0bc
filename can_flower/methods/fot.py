"""FOT's linear algebra. A layer is a matrix of outputs × d, where d is the size of one input or patch."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from can_flower.messages import MOST_IMAGES, Bundle
from can_flower.messages.exchange import Exchange, Expected, Layout, Reveals


class InputSketch(Exchange):
    """For some layers, a sketch X*·G of this shape, and ρ = ‖X*‖/‖X‖ times the site's number of images."""

    name = "sketch"
    combine = "sum"
    reveals = Reveals.FEATURE_SUMS

    shapes: dict[str, tuple[int, int]]
    bases: Bundle

    def layout(self) -> Layout:
        layout = {f"outside/{name}": Expected((), torch.float64, 0, MOST_IMAGES) for name in self.shapes}
        layout |= {name: Expected(shape, torch.float32) for name, shape in self.shapes.items()}
        return layout | {"examples": Expected((), torch.int64, 1, MOST_IMAGES)}


def protected_layers(backbone: nn.Module) -> dict[str, nn.Conv2d | nn.Linear]:
    """Return the linear and ungrouped convolutional layers, by their weight's name in the model."""
    layers = {name: each for name, each in backbone.named_modules() if isinstance(each, nn.Conv2d | nn.Linear)}
    return {f"backbone.{name}.weight": each for name, each in layers.items() if getattr(each, "groups", 1) == 1}


def input_rows(layer: nn.Conv2d | nn.Linear, inputs: Tensor) -> Tensor:
    """Return Xᵀ, the layer's inputs with one row for each vector or patch that its matrix multiplies."""
    if isinstance(layer, nn.Conv2d):
        assert not isinstance(layer.padding, str)
        inputs = functional.unfold(inputs, layer.kernel_size, layer.dilation, layer.padding, layer.stride).mT
    return inputs.flatten(0, -2)


def project_out(rows: Tensor, basis: Tensor) -> Tensor:
    """Return Δ − Δ·O·Oᵀ, the part of each row that is orthogonal to the basis (survey, Eq. 20)."""
    return rows - rows @ basis @ basis.T


def extend_basis(basis: Tensor, gram: Tensor, outside: float, threshold: float) -> Tensor:
    """Add the fewest leading directions of a sketch S, at least one, that reach the threshold (survey, Eq. 21).

    ``gram`` is S·Sᵀ, whose eigenvalues are S's squared singular values. ``outside`` is ρ = ‖X*‖/‖X‖.
    """
    free_dimensions = len(basis) - basis.shape[1]
    if not free_dimensions or outside <= 0:
        return basis
    energies, directions = (each.flip(-1) for each in torch.linalg.eigh(gram.double()))
    needed = (outside - (1 - threshold)) / outside
    too_few = int((energies.cumsum(0) <= needed * energies.sum()).sum())
    count = min(free_dimensions, too_few + 1)
    return torch.linalg.qr(torch.cat([basis.double(), directions[:, :count]], dim=1)).Q.float()
