"""The Gaussian head: a linear discriminant, solved from sums that sites can add up."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from can_flower.head.triangles import add_product, as_square, as_triangle, lower_square, triangle_size

WIDEST_IN_FLOAT64 = 1024
"""Up to this width a triangle in float64 is about 4 MB at most."""

SMALLEST_VARIANCE = 0.01
"""This share of the mean variance is added to each feature's, before the feature is standardised."""

MEAN_LEAD = 40
"""By how much a class's mean image scores higher for its class than for the others, on average."""

DIRECTIONS = 96
IMAGES_FOR_A_DIRECTION = 5
"""So that the main directions do not span the images' own residuals. An outlier can still dominate one."""
POWER_STEPS = 4

NEVER = -1e30
"""The bias of a class for which there are no statistics."""

MomentSums = dict[str, Tensor]
"""``counts`` and ``sums`` by class, and ``second`` = Σ ffᵀ. To follow drift, also ``old_sum`` = Σ g,
``old_second`` = Σ ggᵀ and ``cross`` = Σ gfᵀ, where g is the previous model's feature of the same image.
``second`` and ``old_second`` are triangles."""


def moment_shapes(classes: int, width: int, *, drift: bool) -> dict[str, tuple[int, ...]]:
    """Return the shape of each tensor of ``MomentSums``."""
    triangle = (triangle_size(width),)
    shapes = {"counts": (classes,), "sums": (classes, width), "second": triangle}
    if drift:
        shapes |= {"old_sum": (width,), "old_second": triangle, "cross": (width, width)}
    return shapes


def evenly(length: int, most: int) -> Tensor:
    """Return at most ``most`` evenly spaced indices below ``length``."""
    count = min(length, most)
    return torch.arange(count) * length // count


def moment_type(name: str, width: int) -> torch.dtype:
    """Return the type of a sum: float32 for wide second moments, else float64 (docs/methods/gaussian-head.md)."""
    return torch.float32 if name in ("second", "old_second", "cross") and width > WIDEST_IN_FLOAT64 else torch.float64


def measure(batches: Iterable[tuple[Tensor, Tensor, Tensor | None]], moments: MomentSums) -> MomentSums:
    """Add batches of (labels, features, the previous model's features) to ``moments``, in place."""
    for labels, features, old_features in batches:
        new = features.to(moments["second"].dtype)
        moments["counts"] += labels.bincount(minlength=len(moments["counts"]))
        moments["sums"].index_add_(0, labels, new.double())
        add_product(moments["second"], new, new)
        if old_features is not None:
            old = old_features.to(new.dtype)
            moments["old_sum"] += old.sum(0, dtype=torch.float64)
            add_product(moments["old_second"], old, old)
            moments["cross"].addmm_(old.T, new)
    return moments


class Gaussians(NamedTuple):
    """A mean for each class, and one scatter about those means: the shared covariance times the image count."""

    counts: Tensor
    means: Tensor
    scatter: Tensor
    """A triangle, or the whole square as earlier releases stored it."""

    def padded(self, classes: int) -> "Gaussians":
        """Return a copy with rows for at least this many classes."""
        missing = max(0, classes - len(self.counts))
        counts = pad(self.counts, (0, missing))
        means = pad(self.means, (0, 0, 0, missing))
        return Gaussians(counts, means, as_triangle(self.scatter).clone())


class Drift(NamedTuple):
    """An affine map: new features ≈ old features @ ``matrix`` + ``shift``, with error covariance ``residual``."""

    matrix: Tensor
    shift: Tensor
    residual: Tensor


def gaussians_of(moments: MomentSums) -> Gaussians:
    """Return the class means and the scatter Σ ffᵀ − Σ n·μμᵀ that these sums give."""
    seen = moments["counts"] > 0
    means = moments["sums"] / moments["counts"].where(seen, 1)[:, None]  # A capped site's count may be below 1.
    scatter = add_product(moments["second"].clone(), -means[seen], moments["sums"][seen])
    return Gaussians(moments["counts"], means, scatter)


def _ridge(matrix: Tensor, scale: float) -> Tensor:
    """Return scale·trace/d. It stays above 0, so that constant features can be solved for."""
    return scale * matrix.diagonal().mean().clamp(min=1e-9)


def fit_drift(moments: MomentSums, *, ridge: float) -> Drift:
    """Fit the affine map from old features to new, by ridge regression towards the identity."""
    count = moments["counts"].sum()
    old_mean = moments["old_sum"] / count
    new_mean = moments["sums"].sum(0) / count
    old = as_square(moments["old_second"]) / count - old_mean.outer(old_mean)
    cross = moments["cross"].double() / count - old_mean.outer(new_mean)
    new = as_square(moments["second"]) / count - new_mean.outer(new_mean)
    pull = _ridge(old, ridge) * torch.eye(len(old), dtype=old.dtype, device=old.device)
    matrix = torch.linalg.solve(old + pull, cross + pull)
    explained = matrix.T @ cross
    shift = new_mean - old_mean @ matrix
    residual = new - explained - explained.T + matrix.T @ old @ matrix
    return Drift(matrix, shift, residual)


def move(gaussians: Gaussians, drift: Drift) -> Gaussians:
    """Map the old classes into the new model's feature space. Σ becomes WᵀΣW plus the residual."""
    scatter = drift.matrix.T @ as_square(gaussians.scatter) @ drift.matrix + gaussians.counts.sum() * drift.residual
    return Gaussians(gaussians.counts, gaussians.means @ drift.matrix + drift.shift, scatter)


def merge(old: Gaussians, new: Gaussians) -> Gaussians:
    """Pool two sets of Gaussians by image count. ``new`` has a row for every class so far, old ones included."""
    old_counts = pad(old.counts, (0, len(new.counts) - len(old.counts)))
    old_means = new.means.clone()
    old_means[: len(old.means)] = old.means
    counts = old_counts + new.counts
    gap = new.means - old_means
    new_fraction = (new.counts / counts.where(counts > 0, 1))[:, None]
    scatter = as_triangle(new.scatter).clone().add_(as_triangle(old.scatter))
    both = old_counts * new.counts > 0
    if both.any():
        add_product(scatter, (old_counts[:, None] * new_fraction * gap)[both], gap[both])
    return Gaussians(counts, old_means + new_fraction * gap, scatter)


def difference(whole: Gaussians, part: Gaussians) -> Gaussians:
    """Return the Gaussians of the images that ``whole`` has beyond ``part``. It undoes ``merge``."""
    counts = whole.counts - part.counts
    sums = whole.counts[:, None] * whole.means - part.counts[:, None] * part.means
    means = sums / counts.where(counts > 0, 1)[:, None]
    gap = means - part.means
    weights = part.counts * counts / whole.counts.clamp(min=1)
    scatter = as_triangle(whole.scatter) - as_triangle(part.scatter)
    return Gaussians(counts, means, add_product(scatter, -weights[:, None] * gap, gap))


def amended(gaussians: Gaussians, change: MomentSums) -> Gaussians:
    """Return the Gaussians after a signed change to the sums behind them. ``change`` has a row for every class."""
    counts, means, scatter = gaussians.padded(len(change["counts"]))
    touched = (change["counts"] != 0) | change["sums"].any(1)
    sums = counts[touched, None] * means[touched]
    new_sums = sums + change["sums"][touched]
    counts = counts + change["counts"]
    left = counts[touched, None]
    new_means = torch.where(left > 0, new_sums / left.where(left > 0, 1), 0)
    # These terms nearly cancel the second moment's change, so they meet it before either is rounded into the scatter.
    step = change["second"].to(torch.float64, copy=True)
    add_product(step, torch.cat([sums, -new_sums]), torch.cat([means[touched], new_means]))
    means[touched] = new_means
    return Gaussians(counts, means, scatter.add_(step))


def added(total: MomentSums | None, change: MomentSums) -> MomentSums:
    """Return sums with a row for every class so far, after a signed change to them."""
    if total is None:
        return change
    classes = max(len(total["counts"]), len(change["counts"]))  # A late sum is of an earlier task, with fewer.
    total, change = (by_label(each, range(len(each["counts"])), classes) for each in (total, change))
    return {name: each + change[name] for name, each in total.items()}


def by_label(moments: MomentSums, labels: Sequence[int], classes: int) -> MomentSums:
    """Return the counts, sums and second moment with a row for each of so many classes, given each row's label."""
    index = torch.tensor(labels, dtype=torch.long, device=moments["counts"].device)
    rows = {name: moments[name].new_zeros(classes, *moments[name].shape[1:]) for name in ("counts", "sums")}
    rows = {name: each.index_add_(0, index, moments[name]) for name, each in rows.items()}
    return rows | {"second": moments["second"]}


def signed_change(amendment: MomentSums, former: Sequence[int], present: Sequence[int]) -> MomentSums:
    """Return what an amendment adds to the sums. Corrections move features from ``former`` to ``present`` labels."""
    change = {name: -amendment[name] for name in ("counts", "sums", "second")}
    for name, moved in {"counts": amendment["corrected"].double(), "sums": amendment["corrected_sums"]}.items():
        change[name].index_add_(0, torch.tensor(former, dtype=torch.long), -moved)
        change[name].index_add_(0, torch.tensor(present, dtype=torch.long), moved)
    return change


def fold(gaussians: Gaussians, *, into: int, others: Sequence[int]) -> Gaussians:
    """Merge the classes ``others`` into the class ``into``. The scatter gains that of their means."""
    labels = [into, *others]
    counts, means, scatter = gaussians.padded(max(labels) + 1)
    total = counts[labels].sum()
    mean = counts[labels] @ means[labels] / total.where(total > 0, 1)
    gaps = means[labels] - mean
    add_product(scatter, counts[labels, None] * gaps, gaps)
    counts[labels] = 0
    means[labels] = 0
    counts[into] = total
    means[into] = mean
    return Gaussians(counts, means, scatter)


def without(gaussians: Gaussians, *, label: int) -> Gaussians:
    """Remove a class. Its own part of the scatter is not known, so the covariance stays as it is."""
    counts, means, scatter = gaussians.padded(label + 1)
    counts[label] = 0
    means[label] = 0
    return Gaussians(counts, means, scatter.mul_(counts.sum() / gaussians.counts.sum().clamp(min=1)))


def denoised(gaussians: Gaussians, *, deviation: float) -> Gaussians:
    """Repair a scatter whose entries have noise of deviation σ.

    Negative eigenvalues become 0, and all are raised by 2σ√d, which is the noise's spectral norm.
    """
    values, vectors = torch.linalg.eigh(as_square(gaussians.scatter))
    values = values.clamp(min=0) + 2 * deviation * math.sqrt(len(values))
    return gaussians._replace(scatter=(vectors * values) @ vectors.T)


def _solve(gaussians: Gaussians, targets: Tensor, shrinkage: float, standardised: bool) -> Tensor:
    """Return targets·Σ⁻¹, with a ridge that stays well above rounding error.

    It works in the scatter's type, and holds only one square matrix in memory.
    """
    count = gaussians.counts.sum().clamp(min=1)
    matrix = lower_square(gaussians.scatter)
    matrix /= count
    if standardised:
        mean_square = matrix.diagonal() + gaussians.counts @ gaussians.means.square() / count
        ridge = shrinkage * (matrix.diagonal() + _ridge(matrix, SMALLEST_VARIANCE))
    else:
        mean_square = matrix.diagonal().mean() + gaussians.counts @ gaussians.means.square().mean(1) / count
        ridge = _ridge(matrix, shrinkage)
    rounding = 10 * torch.finfo(matrix.dtype).eps * math.sqrt(len(matrix)) * mean_square
    matrix.diagonal().add_(ridge.maximum(rounding))
    diagonal = matrix.diagonal().clone()
    # LAPACK works by columns, so it takes the transposed view in place.
    upper = matrix.T
    failed = matrix.new_zeros((), dtype=torch.int)
    torch.linalg.cholesky_ex(upper, upper=True, out=(upper, failed))
    if failed:  # Features that hardly vary, or sums that no images could give.
        matrix = as_square(gaussians.scatter) / count
        return torch.linalg.solve(matrix.diagonal_scatter(diagonal.double()), targets.T).T
    halfway = torch.linalg.solve_triangular(upper, targets.to(upper), upper=True, left=False)
    return torch.linalg.solve_triangular(upper.T, halfway, upper=False, left=False).double()


def discriminant(
    gaussians: Gaussians, *, shrinkage: float, cosine: bool = False, standardised: bool = False
) -> tuple[Tensor, Tensor]:
    """Return the weights Σ⁻¹μ and the biases −½μᵀΣ⁻¹μ, which give every class the same prior.

    With ``cosine``, a class scores by its angle to the image, seen from the centre of the means and in Σ's
    metric. Classes near that centre then no longer win every image that is like no class.

    ``standardised`` measures each feature in its own deviation within classes, so Σ is shrunk towards its diagonal.
    The logits then have the scale ``MEAN_LEAD``, whatever the shrinkage and the number of images.
    """
    seen = gaussians.counts > 0
    centre = gaussians.means[seen].mean(0) if cosine else torch.zeros_like(gaussians.means[0])
    means = (gaussians.means - centre) * seen[:, None]
    weight = _solve(gaussians, means, shrinkage, standardised)
    squares = (weight * means).sum(1)
    bias = -squares / 2
    if cosine:
        lengths = squares.clamp(min=1e-12).sqrt()
        weight = weight * (lengths[seen].mean() / lengths)[:, None]
        bias = -weight @ centre
    if standardised:
        offsets = gaussians.means[seen] - gaussians.means[seen].mean(0)
        scale = MEAN_LEAD / (weight[seen] * offsets).sum(1).mean().clamp(min=1e-12)
        weight, bias = scale * weight, scale * bias
    return weight, torch.where(seen, bias, NEVER)


def main_directions(gaussians: Gaussians) -> tuple[Tensor, Tensor]:
    """Return each feature's deviation within classes, and orthonormal rows that span the main directions in its units.

    They come from subspace iteration on the correlation matrix plus a ridge, from a start that never changes.
    """
    lower = lower_square(gaussians.scatter)
    count = gaussians.counts.sum().clamp(min=1).item()
    lower /= count
    lower.diagonal().clamp_(min=0)
    deviations = (lower.diagonal() + _ridge(lower, SMALLEST_VARIANCE)).sqrt()
    lower /= deviations
    lower /= deviations[:, None]
    lower.diagonal().add_(0.1).div_(2)  # The lower triangle and its transpose then add up to that matrix.
    spare = count - (gaussians.counts > 0).sum().item()
    wanted = max(0, min(DIRECTIONS, len(lower) // 4, int(spare // IMAGES_FOR_A_DIRECTION)))
    basis = torch.randn(len(lower), wanted, generator=torch.Generator().manual_seed(0)).to(lower)
    for _ in range(POWER_STEPS):
        basis = torch.linalg.qr(lower @ basis + lower.T @ basis).Q
    return deviations, basis.T
