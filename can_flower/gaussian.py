"""The Gaussian head: a linear discriminant, solved in float64 from sums that sites can add up."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

NEVER = -1e30
"""The bias of a class for which there are no statistics."""

Moments = dict[str, Tensor]
"""``counts`` and ``sums`` by class, and ``second`` = Σ ffᵀ. To follow drift, also ``old_sum`` = Σ g,
``old_second`` = Σ ggᵀ and ``cross`` = Σ gfᵀ, where g is the previous model's feature of the same image."""


def moment_shapes(classes: int, width: int, *, drift: bool) -> dict[str, tuple[int, ...]]:
    shapes = {"counts": (classes,), "sums": (classes, width), "second": (width, width)}
    return shapes | {"old_sum": (width,), "old_second": (width, width), "cross": (width, width)} if drift else shapes


def measure(batches: Iterable[tuple[Tensor, Tensor, Tensor | None]], moments: Moments) -> Moments:
    """Add batches of (labels, features, the previous model's features) to ``moments``, in place."""
    for labels, features, old_features in batches:
        new = features.double()
        moments["counts"].index_add_(0, labels, torch.ones_like(new[:, 0]))
        moments["sums"].index_add_(0, labels, new)
        moments["second"].addmm_(new.T, new)
        if old_features is not None:
            old = old_features.double()
            moments["old_sum"] += old.sum(0)
            moments["old_second"].addmm_(old.T, old)
            moments["cross"].addmm_(old.T, new)
    return moments


class Gaussians(NamedTuple):
    """A mean for each class, and one scatter about those means: the shared covariance times the image count."""

    counts: Tensor
    means: Tensor
    scatter: Tensor


class Drift(NamedTuple):
    """New features ≈ old features @ ``matrix`` + ``shift``, with errors of covariance ``residual``."""

    matrix: Tensor
    shift: Tensor
    residual: Tensor


def gaussians_of(moments: Moments) -> Gaussians:
    means = moments["sums"] / moments["counts"].clamp(min=1)[:, None]
    return Gaussians(moments["counts"], means, moments["second"] - means.T @ moments["sums"])


def _ridge(matrix: Tensor, share: float) -> Tensor:
    """share·trace/d on the diagonal, and never quite nothing, so that constant features can be solved for."""
    size = share * matrix.diagonal().mean().clamp(min=1e-9)
    return size * torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)


def fit_drift(moments: Moments, *, ridge: float) -> Drift:
    """The affine map from old features to new, by ridge regression towards the identity."""
    count = moments["counts"].sum()
    old_mean, new_mean = moments["old_sum"] / count, moments["sums"].sum(0) / count
    old = moments["old_second"] / count - old_mean.outer(old_mean)
    cross = moments["cross"] / count - old_mean.outer(new_mean)
    new = moments["second"] / count - new_mean.outer(new_mean)
    pull = _ridge(old, ridge)
    matrix = torch.linalg.solve(old + pull, cross + pull)
    explained = matrix.T @ cross
    return Drift(matrix, new_mean - old_mean @ matrix, new - explained - explained.T + matrix.T @ old @ matrix)


def move(gaussians: Gaussians, drift: Drift) -> Gaussians:
    """The old classes as the new model would see them: Σ becomes WᵀΣW plus the residual."""
    scatter = drift.matrix.T @ gaussians.scatter @ drift.matrix + gaussians.counts.sum() * drift.residual
    return Gaussians(gaussians.counts, gaussians.means @ drift.matrix + drift.shift, scatter)


def merge(old: Gaussians, new: Gaussians) -> Gaussians:
    """Pool by image count. ``new`` has a row for every class so far, and may bring more of an old one."""
    added = len(new.counts) - len(old.counts)
    old_counts, old_means = torch.nn.functional.pad(old.counts, (0, added)), new.means.clone()
    old_means[: len(old.means)] = old.means
    counts, gap = old_counts + new.counts, new.means - old_means
    new_share = (new.counts / counts.clamp(min=1))[:, None]
    between = (old_counts[:, None] * new_share * gap).T @ gap
    return Gaussians(counts, old_means + new_share * gap, old.scatter + new.scatter + between)


def discriminant(gaussians: Gaussians, *, shrinkage: float, cosine: bool = False) -> tuple[Tensor, Tensor]:
    """The weights Σ⁻¹μ and the biases −½μᵀΣ⁻¹μ, which give every class the same prior.

    With ``cosine``, a class scores by its angle to the image, seen from the centre of the means and in Σ's
    metric. Classes near that centre then no longer win every image that is like no class.
    """
    seen = gaussians.counts > 0
    centre = gaussians.means[seen].mean(0) if cosine else torch.zeros_like(gaussians.means[0])
    means = (gaussians.means - centre) * seen[:, None]
    covariance = gaussians.scatter / gaussians.counts.sum().clamp(min=1)
    weight = torch.linalg.solve(covariance + _ridge(covariance, shrinkage), means.T).T
    squares = (weight * means).sum(1)
    if not cosine:
        return weight, torch.where(seen, -squares / 2, NEVER)
    lengths = squares.clamp(min=1e-12).sqrt()
    weight = weight * (lengths[seen].mean() / lengths)[:, None]
    return weight, torch.where(seen, -weight @ centre, NEVER)
