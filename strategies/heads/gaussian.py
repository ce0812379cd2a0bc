"""The server's part of the Gaussian head, which any strategy can use."""

import math
from functools import partial, reduce
from typing import Any, Literal, cast

import torch

from can_flower.config import Count, Positive, Settings
from can_flower.console import warn
from can_flower.data.tasks import Task
from can_flower.errors import FederationError
from can_flower.evaluation.calibration import set_aside_count
from can_flower.head import gaussian
from can_flower.head.exchanges import Moments, NoisyMoments, OwnMoments
from can_flower.messages import FEWEST_IN_A_SUM, RETIRED, Bundle, Payload, under
from can_flower.models.classifier import Classifier
from can_flower.models.committee import assemble
from can_flower.models.descriptor import Descriptor, DescriptorOptions
from can_flower.privacy.noise import coarse_deviation_for
from strategies.federation.sites import Requests, Sites
from strategies.heads import absences
from strategies.heads.calibrating import calibrate, calibrated
from strategies.heads.patch_filters import FilterFitting

SHARE = "share/"
"""Starts the name of the bundle with one site's own Gaussians."""
NOISE = "model/noise"
"""The variance of the noise that each entry of the scatter has gathered, in a private run."""


class HeadOptions(DescriptorOptions):
    head: Literal["trained", "gaussian"] = "trained"
    """``trained``, or the ``gaussian`` head. The personal methods take only the first, and ``closed-form`` only the
    second."""
    minimum_count: Count = 5
    """A site sends no feature sums of a class of which it has fewer images."""
    drift_ridge: Positive = 0.01
    """The pull of the Gaussian head's drift map towards the identity, times trace/d."""
    shrinkage: Positive = 0.05
    """Added to the diagonal of the Gaussian head's covariance, times trace/d. Lower it when images far outnumber d."""
    cosine: bool = False
    """The Gaussian head scores by angle instead of distance."""


def solve_head(
    model: Classifier, options: HeadOptions, settings: Settings, state: Payload, sites: Sites, set_aside: float = 0
) -> Classifier:
    """Bring the Gaussians in ``state`` up to this task, and return the model's backbone under their discriminant.

    The share ``set_aside`` of the images enters only after it has calibrated the head that the others give.
    """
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
    question = (NoisyMoments if settings.privacy.epsilon else Moments)(
        descriptor=descriptor,
        classes=len(sites.task.classes),
        width=solved.width,
        minimum_count=options.minimum_count,
        describer=describer,
        old_describer=old_describer if drift else None,
    )
    add: absences.Add = (
        _added_shares if settings.method.get("keep_shares") else partial(_added, ridge=options.drift_ridge)
    )
    rule: dict[str, Any] = {"set_aside": set_aside, "minimum_count": options.minimum_count}
    if settings.method["name"] == "closed-form":  # Its backbone stays, so sums fit whenever they come.
        add = absences.noting(add)
        if not (settings.federation.secure_sums or sites.roster.shares):
            absences.catch_up(add, question.model_copy(update=rule), sites, state)
    aside = partial(set_aside_count, share=set_aside, minimum_count=options.minimum_count)
    asked = [site for site, counts in sites.images().items() if any(map(aside, counts))]
    if settings.federation.secure_sums and len(asked) < FEWEST_IN_A_SUM:
        asked = []
    if asked:
        gaussians = add(question.model_copy(update=rule | {"part": "fitted"}), sites, state, None)
        state.bundles["gaussians"] = Bundle.of(gaussians._asdict())
        calibrate(_under_head(solved, gaussians, options, state), sites, state, asked, **rule)
        question = question.model_copy(update=rule | {"part": "aside"})
    gaussians = add(question, sites, state, dict.fromkeys(asked, Payload()) or None)
    retired, counts = state.values.get(RETIRED, ()), zip(sites.task.names, gaussians.counts, strict=True)
    if lacking := [name for name, count in counts if not count and name not in retired]:
        cause = f"No site sent {options.minimum_count} images' worth (method.minimum_count) of {lacking}"
        if len(lacking) == len(sites.task.names):
            raise FederationError(f"{cause}.")
        warn(f"{cause}, so the model never predicts them.")
    state.bundles |= {"describer": describer, "gaussians": Bundle.of(gaussians._asdict())}
    return _under_head(solved, gaussians, options, state)


def stored_head(settings: Settings, state: Payload) -> Classifier:
    """The model that the Gaussians in ``state`` give, without asking any site."""
    solved = assemble(settings, {"descriptor": state.values["descriptor"]}, state.bundles["describer"].tensors())
    gaussians = gaussian.Gaussians(**state.bundles["gaussians"].tensors())
    return calibrated(_under_head(solved, gaussians, HeadOptions.pick(settings.method), state), state)


def pooled_shares(state: Payload) -> gaussian.Gaussians:
    """The Gaussians of all the sites whose shares are in ``state``. A site that was away lacks the later classes."""
    shares = (gaussian.Gaussians(**state.bundles[name].tensors()) for name in sorted(state.bundles) if is_share(name))
    return reduce(_merged, shares)


def is_share(name: str) -> bool:
    return name.startswith(SHARE)


def _under_head(solved: Classifier, gaussians: gaussian.Gaussians, options: HeadOptions, state: Payload) -> Classifier:
    if variance := state.values.get(NOISE):
        gaussians = gaussian.denoised(gaussians, deviation=math.sqrt(variance))
    solved.head.assign(*gaussian.discriminant(gaussians, shrinkage=options.shrinkage, cosine=options.cosine))
    solved.head.centres = gaussians.means.to(solved.head.weight)
    return solved


def _by_label(moments: gaussian.Moments, task: Task) -> gaussian.Moments:
    """From a row for each of the task's classes to one for every class so far."""
    for name in ("counts", "sums"):
        rows = moments[name].new_zeros(len(task.names), *moments[name].shape[1:])
        moments[name] = rows.index_copy_(0, torch.tensor(task.classes), moments[name])
    return moments


def _updated(stored: Bundle | None, moments: gaussian.Moments, ridge: float = 0) -> gaussian.Gaussians:
    if stored is None:
        return gaussian.gaussians_of(moments)
    old = gaussian.Gaussians(**stored.tensors())
    if "cross" in moments and moments["counts"].any():
        old = gaussian.move(old, gaussian.fit_drift(moments, ridge=ridge))
    return _merged(old, gaussian.gaussians_of(moments))


def _merged(*both: gaussian.Gaussians) -> gaussian.Gaussians:
    return gaussian.merge(*sorted(both, key=lambda each: len(each.counts)))


def _added(question: Moments, sites: Sites, state: Payload, to: Requests | None, ridge: float) -> gaussian.Gaussians:
    moments, privacy = sites.total(question, to), sites.settings.privacy
    if not moments:
        return gaussian.Gaussians(**state.bundles["gaussians"].tensors())
    if privacy.epsilon:
        noises = 1 if sites.settings.federation.secure_sums else len(set(sites.summed) - sites.watch.left_out)
        variance = noises * coarse_deviation_for(privacy.epsilon, privacy.delta) ** 2
        state.values[NOISE] = state.values.get(NOISE, 0) + variance
        moments["counts"].clamp_(min=1)
    return _updated(state.bundles.get("gaussians"), _by_label(moments, sites.task), ridge)


def _added_shares(question: Moments, sites: Sites, state: Payload, to: Requests | None) -> gaussian.Gaussians:
    for site, moments in sites.watch.each(sites.each(OwnMoments(**dict(question)), to)).items():
        share = _updated(state.bundles.get(SHARE + site), _by_label(moments, sites.task))
        state.bundles[SHARE + site] = Bundle.of(share._asdict())
    return pooled_shares(state)
