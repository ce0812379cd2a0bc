"""What the server keeps of a site's sums of features while it adds them up, and what it concludes from that."""

import math
from collections.abc import Mapping, Sequence
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from can_flower.head.gaussian import Gaussians, Moments, evenly
from can_flower.head.triangles import as_triangle, diagonal, positions
from strategies.defence.labels import Sketch, label_findings
from strategies.defence.yardstick import FEWEST_COMPARED, Finding

SKETCH_WIDTH = 192
ROUNDING = 1.01
LENGTH_NAMED = 5
NOISE_DEVIATIONS = 8
IMPOSSIBLE = Finding("impossible", "no images could give its sums of features: they look scaled, or their sign flipped")


class Summary(NamedTuple):
    """Its size does not grow with the square of the features' width. ``lengths`` are their root mean squares."""

    images: float
    possible: bool
    lengths: Sequence[float] = ()
    sketch: Sketch | None = None


def summarise(moments: Moments) -> Summary:
    counts, sums = moments["counts"], moments["sums"]
    images, sound = float(counts.sum()), possible(moments)
    if not (images and sound):
        return Summary(images, sound)
    kept = evenly(sums.shape[1], SKETCH_WIDTH)
    means = sums[:, kept] / counts.clamp(min=1)[:, None]
    scatter = moments["second"][positions(kept[:, None], kept)].double() - means.T @ sums[:, kept]
    lengths = [
        math.sqrt(_diagonal(moments, name).sum() / images) for name in ("second", "old_second") if name in moments
    ]
    return Summary(images, True, lengths, Sketch(counts.clone(), means, scatter))


def summarise_stored(gaussians: Gaussians, labels: Sequence[int]) -> Summary:
    """The Gaussians so far, as a site that has all their images and these of their classes."""
    counts, means, scatter = gaussians.counts, gaussians.means, as_triangle(gaussians.scatter)
    images, kept = float(counts.sum()), evenly(means.shape[1], SKETCH_WIDTH)
    squares = diagonal(scatter).sum() + counts @ means.square().sum(1)
    whole = Sketch(counts, means[:, kept], scatter[positions(kept[:, None], kept)].double())
    rows = torch.tensor(labels)
    rows, known = rows.clamp(max=len(counts) - 1), rows < len(counts)
    part = Sketch(counts[rows] * known, whole.means[rows], whole.scatter)
    part = part._replace(scatter=whole.scatter * part.freedom / max(whole.freedom, 1))
    return Summary(images, True, [math.sqrt(max(float(squares), 0) / max(images, 1))], part)


def summarise_noisy(moments: Moments, deviation: float) -> Summary:
    """In a private run, where a feature's length is at most 1 and each entry has noise of this deviation."""
    classes, width = moments["sums"].shape
    images, margin = float(moments["counts"].sum()), NOISE_DEVIATIONS * deviation * math.sqrt(classes + width)
    within = -margin <= _diagonal(moments, "second").sum() <= ROUNDING * images + margin
    return Summary(max(images, margin), bool(within))


def _diagonal(moments: Moments, name: str) -> Tensor:
    return diagonal(moments[name]).double()


def possible(moments: Moments) -> bool:
    """What the Cauchy-Schwarz inequality asks of any features' sums, in one pass over them."""
    counts, sums, squares = moments["counts"], moments["sums"], _diagonal(moments, "second")
    trace = squares.sum()
    if (squares < 0).any() or sums[counts < 1].any():
        return False
    bounds = [((sums.square() / counts.clamp(min=1)[:, None]).sum(0), squares + 1e-9 * trace)]
    bounds += [(moments["second"].norm(), trace), (trace, trace * counts.any())]
    if "cross" in moments:
        old = _diagonal(moments, "old_second").sum()
        bounds += [(moments["old_second"].norm(), old), (moments["cross"].norm(), (old * trace).sqrt())]
        bounds += [(moments["old_sum"].square().sum(), counts.sum() * old)]
    return all((value <= ROUNDING * bound).all() for value, bound in bounds)


def sum_findings(summaries: Mapping[str, Summary], names: Sequence[str]) -> dict[str, Finding]:
    findings = {site: IMPOSSIBLE for site, each in summaries.items() if not each.possible}
    lengths = {site: each.lengths for site, each in summaries.items() if each.lengths}
    if len(lengths) >= FEWEST_COMPARED:
        usual = [median(column) for column in zip(*lengths.values(), strict=True)]
        for site, own in lengths.items():
            for ratio in (length / other for length, other in zip(own, usual, strict=True) if other):
                if not 1 / LENGTH_NAMED <= ratio <= LENGTH_NAMED:
                    findings[site] = Finding("length", f"its features are {ratio:.3g} times as long as the others'")
    sketches = {site: each.sketch for site, each in summaries.items() if each.sketch and site not in findings}
    return findings | label_findings(sketches, names)
