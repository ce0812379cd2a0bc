"""The server's part of the Gaussian head, which any strategy can use."""

from typing import Literal

import torch

from can_flower import gaussian
from can_flower.config import Count, Positive, Settings
from can_flower.console import warn
from can_flower.errors import FederationError
from can_flower.messages import Bundle, Payload
from can_flower.models.classifier import Classifier
from can_flower.models.descriptor import DescriptorOptions
from strategies.replies import check_tensors
from strategies.sites import Exchange, Sites


class HeadOptions(DescriptorOptions):
    head: Literal["trained", "gaussian"] = "trained"
    minimum_count: Count = 5
    drift_ridge: Positive = 0.01
    shrinkage: Positive = 0.05
    cosine: bool = False


def solve_head(model: Classifier, options: HeadOptions, settings: Settings, state: Payload, sites: Sites) -> Classifier:
    """Bring the Gaussians in ``state`` up to this task, and return the model's backbone under their discriminant."""
    # Where training never flips an image, its mirror may be another class.
    chosen = dict(options) | {"mirror": options.mirror and settings.data.augmentation.flip}
    descriptor = state.values.setdefault("descriptor", DescriptorOptions.pick(chosen).model_dump())
    solved = Classifier(settings, DescriptorOptions.pick(descriptor)).with_backbone_of(model)
    bundles = {"describer": solved.pack()}
    drift = state.bundles.get("describer", bundles["describer"]) != bundles["describer"]
    if drift:
        bundles["old describer"] = state.bundles["describer"]
    request = Payload({"descriptor": descriptor, "minimum_count": options.minimum_count}, bundles)
    moments = _gather(sites, request, solved.width, drift)

    gaussians = gaussian.gaussians_of(moments)
    if "gaussians" in state.bundles:
        old = gaussian.Gaussians(**state.bundles["gaussians"].tensors())
        if drift and moments["counts"].any():
            old = gaussian.move(old, gaussian.fit_drift(moments, ridge=options.drift_ridge))
        gaussians = gaussian.merge(old, gaussians)
    if lacking := [name for name, count in zip(sites.task.names, gaussians.counts, strict=True) if not count]:
        cause = f"No site sent {options.minimum_count} images' worth (method.minimum_count) of {lacking}"
        if len(lacking) == len(sites.task.names):
            raise FederationError(f"{cause}.")
        warn(f"{cause}, so the model never predicts them.")
    state.bundles |= {"describer": bundles["describer"], "gaussians": Bundle.of(gaussians._asdict())}
    solved.head.assign(*gaussian.discriminant(gaussians, shrinkage=options.shrinkage, cosine=options.cosine))
    return solved


def _gather(sites: Sites, request: Payload, width: int, drift: bool) -> gaussian.Moments:
    """The sites' moments, added up, with a row for every class so far."""
    task = sites.task
    shapes = gaussian.moment_shapes(len(task.classes), width, drift=drift)

    def read(payload: Payload) -> Bundle:
        moments = payload.bundles["moments"].tensors()
        check_tensors(moments, shapes)
        if (moments["counts"] < 0).any():
            raise ValueError("a count is negative")
        return payload.bundles["moments"]  # Decoded again below, so that one copy is in memory at a time.

    # Every holder is asked, present or not: these images are never seen again, so an absence must be named.
    answers = sites.ask(Exchange("moments", read, required=True), dict.fromkeys(sites.holders, request))
    total = {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}
    for bundle in answers.values():
        for name, tensor in bundle.tensors().items():
            total[name] += tensor
    for name in ("counts", "sums"):
        rows = total[name].new_zeros(len(task.names), *total[name].shape[1:])
        total[name] = rows.index_copy_(0, torch.tensor(task.classes), total[name])
    return total
