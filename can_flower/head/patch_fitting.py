"""The equations that fit patch filters. They read only sums over patches, never a single patch."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from can_flower.head.triangles import add_product, as_square, triangle_size
from can_flower.messages import Tensors

WHITENING_RIDGE = 0.1
SMALLEST_VARIANCE = 1e-8


class PrincipalAxes(NamedTuple):
    """The mean of some vectors, and their covariance's eigenvalues and eigenvectors (columns), the largest first."""

    mean: Tensor
    variances: Tensor
    axes: Tensor


def zero_sums(length: int, device: torch.device) -> Tensors:
    """Return the count, sum and second moment of no vectors."""
    shapes = {"count": (), "sum": (length,), "second": (triangle_size(length),)}
    return {name: torch.zeros(shape, dtype=torch.float64, device=device) for name, shape in shapes.items()}


def add_vectors(sums: Tensors, vectors: Tensor) -> None:
    """Add vectors to the count, the sum and the second moment, in place."""
    sums["count"] += len(vectors)
    sums["sum"] += vectors.sum(0)
    add_product(sums["second"], vectors, vectors)


def principal_axes(sums: Tensors) -> PrincipalAxes:
    """Return the PCA of the summed vectors. Each axis's largest entry is positive, so rounding cannot flip it."""
    mean = sums["sum"] / sums["count"]
    variances, axes = torch.linalg.eigh(as_square(sums["second"]) / sums["count"] - mean.outer(mean))
    signs = axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()
    return PrincipalAxes(mean, variances.flip(0).clamp(min=SMALLEST_VARIANCE), (axes * signs).flip(1))


def whitening(pca: PrincipalAxes, power: float) -> Tensor:
    """Return the covariance to the power −``power``, after a tenth of its mean variance is added as a ridge."""
    scales = (pca.variances + WHITENING_RIDGE * pca.variances.mean()) ** -power
    return (pca.axes * scales) @ pca.axes.T


def nearest(responses: Tensor, *, signless: bool) -> tuple[Tensor, Tensor]:
    """Return, for each patch, the filter with the strongest response, and that response."""
    chosen = (responses.abs() if signless else responses).max(-1).indices
    return chosen, responses.gather(-1, chosen[..., None])[..., 0]


def next_directions(directions: Tensor, sums: Tensor, white: Tensor) -> Tensor:
    """Take a step of spherical k-means, from each filter's Σ response × centred patch.

    The old direction is added, which damps a step on few patches and keeps a filter that has none.
    """
    return functional.normalize(directions + sums @ white, dim=1)


def unit_deviation(filters: Tensor, pca: PrincipalAxes) -> Tensor:
    """Scale the filters so that the responses of each have a standard deviation of 1."""
    return filters / ((filters @ pca.axes).square() @ pca.variances).sqrt()[:, None]
