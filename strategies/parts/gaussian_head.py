"""The server's part of the Gaussian head, which any strategy can use."""

from typing import Literal, cast

import torch

from can_flower import gaussian
from can_flower.config import Count, Positive, Settings
from can_flower.console import warn
from can_flower.errors import FederationError
from can_flower.messages import Bundle, Payload, under
from can_flower.models.classifier import Classifier
from can_flower.models.descriptor import Descriptor, DescriptorOptions
from can_flower.protocol.exchanges import Moments
from strategies.parts.patch_filters import FilterFitting
from strategies.sites import Sites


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
    old_describer = state.bundles.get("describer")
    if patches := cast(Descriptor, solved.backbone).patches:
        if old_describer:
            patches.load_state_dict(under("backbone.patches.", old_describer.tensors()))
        else:
            FilterFitting(patches, sites, options.minimum_count).fit()
    describer = solved.pack()
    drift = old_describer not in (None, describer)
    question = Moments(
        descriptor=descriptor,
        classes=len(sites.task.classes),
        width=solved.width,
        minimum_count=options.minimum_count,
        describer=describer,
        old_describer=old_describer if drift else None,
    )
    gaussians = _updated_gaussians(question, sites, state.bundles.get("gaussians"), options.drift_ridge)
    if lacking := [name for name, count in zip(sites.task.names, gaussians.counts, strict=True) if not count]:
        cause = f"No site sent {options.minimum_count} images' worth (method.minimum_count) of {lacking}"
        if len(lacking) == len(sites.task.names):
            raise FederationError(f"{cause}.")
        warn(f"{cause}, so the model never predicts them.")
    state.bundles |= {"describer": describer, "gaussians": Bundle.of(gaussians._asdict())}
    solved.head.assign(*gaussian.discriminant(gaussians, shrinkage=options.shrinkage, cosine=options.cosine))
    return solved


def _updated_gaussians(question: Moments, sites: Sites, stored: Bundle | None, ridge: float) -> gaussian.Gaussians:
    moments = sites.total(question)
    for name in ("counts", "sums"):  # From a row for each of the task's classes to one for every class so far.
        rows = moments[name].new_zeros(len(sites.task.names), *moments[name].shape[1:])
        moments[name] = rows.index_copy_(0, torch.tensor(sites.task.classes), moments[name])
    if stored is None:
        return gaussian.gaussians_of(moments)
    old = gaussian.Gaussians(**stored.tensors())
    if question.old_describer and moments["counts"].any():
        old = gaussian.move(old, gaussian.fit_drift(moments, ridge=ridge))
    return gaussian.merge(old, gaussian.gaussians_of(moments))
