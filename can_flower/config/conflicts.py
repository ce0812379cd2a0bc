"""The one check of which settings combine. The server runs it on reading them, and each site on every message."""

from collections import Counter
from collections.abc import Iterator
from operator import attrgetter

from can_flower.config import OUR_NETWORKS, PATCH_NETWORKS, FederationSettings, Settings
from can_flower.data.tasks import listed_cells
from can_flower.imports import require_extra
from can_flower.messages import FEWEST_IN_A_SUM
from can_flower.messages.exchange import Exchange, Reveals
from can_flower.methods.table import METHODS, method_of

MIN_SITES = 3
"""The fewest sites among which one is named. Of two sites that differ, either may be the wrong one."""
UNLISTED = "privacy.epsilon needs a public list of classes, since a site will not say which it has. Give tasks.classes."


def conflicts(settings: Settings) -> list[str]:
    """Return a sentence for each pair of settings that cannot be had together."""
    features = (_with_the_method, _with_graphs, _with_lateness, _with_masks, _with_noise)
    return [conflict for feature in features for conflict in feature(settings)]


def resolved(settings: Settings) -> Settings:
    """Return the settings with what ``auto`` turns out as, for masks and for the defence."""
    federation = settings.federation
    defence = federation.defence
    if defence == "auto":
        defence = "robust" if federation.sites >= MIN_SITES else "none"
    masked = not why_unmasked(settings) if federation.secure_sums == "auto" else federation.secure_sums
    return _with_federation(settings, secure_sums=masked, defence=defence)


def why_unmasked(settings: Settings) -> str | None:
    """Return why a run with these settings has no masks, or ``None`` if it has."""
    if not settings.federation.secure_sums:
        return "federation.secure_sums is false"
    return next(_against_masks(_with_federation(settings, secure_sums=True)), None)


def with_implied(settings: Settings) -> Settings:
    """Return the settings with those that a privacy budget implies: features of unit length, and no scores."""
    if not settings.privacy.epsilon:
        return settings
    require_extra("opendp", "privacy")
    unscored = {"holdout": settings.data.holdout or 0, "calibration": settings.data.calibration or 0}
    method = settings.method | {"unit_length": True}
    return settings.model_copy(update={"data": settings.data.model_copy(update=unscored), "method": method})


def defeats_masks(exchange: type[Exchange]) -> bool:
    """Return whether the exchange shows the server one site's own weights or features."""
    return exchange.combine is None and exchange.reveals >= Reveals.FEATURE_SUMS


def _with_the_method(settings: Settings) -> Iterator[str]:
    method = method_of(settings)
    yield from (reason for key, reason in method.refuses.items() if attrgetter(key)(settings))
    if method.round and settings.model.name in PATCH_NETWORKS:
        untrained = " or ".join(name for name, each in METHODS.items() if not each.round)
        yield f"{settings.model.name} is fitted and never trained. Set method.name={untrained}."
    if settings.model.adapt and (method.round or settings.model.name in OUR_NETWORKS + PATCH_NETWORKS):
        yield "model.adapt is for a pretrained transformer under a method that trains nothing, as in the preset dinov2."


def _with_graphs(settings: Settings) -> Iterator[str]:
    graphable = method_of(settings).graphs and settings.model.name in OUR_NETWORKS
    if settings.training.graphs and (settings.training.compile or not graphable):
        methods = " and ".join(name for name, each in METHODS.items() if each.graphs)
        yield f"training.graphs is for {methods} on a built-in network, without training.compile."


def _with_lateness(settings: Settings) -> Iterator[str]:
    federation = settings.federation
    name = settings.method["name"]
    rounds = method_of(settings).round
    if federation.slowdown != FederationSettings().slowdown and not federation.slow_sites:
        yield "federation.slowdown does nothing without federation.slow_sites."
    if not (federation.staleness or federation.slow_sites):
        return
    key = "federation.staleness" if federation.staleness else "federation.slow_sites"
    if not rounds:
        yield f"{name} has no rounds for {key}. An absent site adds its sums later."
    elif federation.staleness and not rounds.may_be_late:
        yield f"{key} is not for {name}, whose replies fit only their own round."


def _with_masks(settings: Settings) -> Iterator[str]:
    federation = settings.federation
    if federation.secure_sums:
        for why in _against_masks(settings):
            yield f"federation.secure_sums hides each site's own reply, but {why}."
    if federation.group_size and not federation.secure_sums:
        yield "federation.group_size is for masked runs, and this one cannot be. federation.secure_sums=true says why."
    if federation.group_size and federation.participation < 1:
        yield "federation.group_size needs every site in every round, so federation.participation must be 1."


def _against_masks(settings: Settings) -> Iterator[str]:
    federation = settings.federation
    for exchange, setting in method_of(settings).exchanges_under(settings).items():
        if defeats_masks(exchange):
            yield f"{setting} needs single replies"
    if settings.report.alone:
        yield "report.alone needs single replies"
    if federation.staleness or federation.slow_sites:
        key = "staleness" if federation.staleness else "slow_sites"
        yield f"federation.{key} is for replies that come late, and masks cancel only within a round"
    if federation.participation * federation.sites + 0.5 < FEWEST_IN_A_SUM:
        yield f"a sum needs at least {FEWEST_IN_A_SUM} sites (federation.sites and participation)"


def _with_federation(settings: Settings, **changes: object) -> Settings:
    return settings.model_copy(update={"federation": settings.federation.model_copy(update=changes)})


def _with_noise(settings: Settings) -> Iterator[str]:
    if not settings.privacy.epsilon:
        return
    uncovered = "privacy.epsilon does not cover"
    for exchange, setting in method_of(settings).exchanges_under(settings).items():
        if exchange.reveals and exchange.sensitivity is Exchange.sensitivity:
            yield f"{uncovered} {setting}: the sites' answers to {exchange.name!r} get no noise."
    if settings.report.alone:
        yield f"{uncovered} report.alone: each site's images would be used twice."
    for (_, name), tasks in Counter(listed_cells(settings)).items():
        if tasks > 1:
            yield f"{uncovered} tasks.classes with {name!r} in two tasks: its images would be used twice."
    if settings.data.site_folders and not settings.tasks.classes:
        yield UNLISTED
