"""The settings that secure sums and differential privacy exclude, and what a run has spent."""

from collections import Counter
from itertools import chain
from typing import TYPE_CHECKING, Any

from can_flower.config import Settings
from can_flower.errors import UnsupportedError
from can_flower.imports import require_extra
from can_flower.messages import FEWEST_IN_A_SUM
from server_app.methods import find_method

if TYPE_CHECKING:
    from server_app.runs.directory import RunDirectory


def protected(settings: Settings) -> Settings:
    """The settings as the protection that they ask for needs them. It raises ``UnsupportedError`` to refuse them."""
    if settings.federation.secure_sums and (cause := _needs_single_replies(settings)):
        raise UnsupportedError(f"federation.secure_sums hides each site's own reply, but {cause}.")
    if not settings.privacy.epsilon:
        return settings
    from can_flower.privacy.coverage import uncovered

    if cause := uncovered(settings):
        raise UnsupportedError(cause)
    require_extra("dp_accounting", "privacy")
    data = settings.data.model_copy(update={"holdout": 0, "calibration": 0})
    return settings.model_copy(update={"data": data, "method": settings.method | {"unit_length": True}})


def _needs_single_replies(settings: Settings) -> str | None:
    from strategies.continual import ContinualStrategy

    options, federation, method = settings.method, settings.federation, find_method(settings.method["name"])
    if federation.defence != "none":
        return "federation.defence compares them"
    if options.get("experts") and options["name"] in ("can", "can-plus"):
        return "CAN's experts are the sites' own models. Set method.experts=false"
    overridden = [
        hook
        for hook in ("combine", "check_reply")
        if getattr(method.strategy_class, hook) is not getattr(ContinualStrategy, hook)
    ]
    if method.single_replies or (overridden and options["name"] not in ("can", "can-plus")):
        return f"{options['name']} needs it"
    if options.get("keep_shares") or settings.report.alone:
        return f"{'report.alone' if settings.report.alone else 'method.keep_shares'} needs it"
    if not settings.data.site_folders and federation.participation * federation.sites + 0.5 < FEWEST_IN_A_SUM:
        return f"only among at least {FEWEST_IN_A_SUM} sites in a round. Raise federation.sites or participation"
    return None


def spent(run: "RunDirectory") -> dict[str, Any]:
    """For results.json. Only shares of one simulated source can learn an image again in a later stage."""
    from can_flower.data.tasks import Task
    from can_flower.privacy import noise

    stages, privacy = run.manifest.stages, run.manifest.settings.privacy
    secure = {"secure_sums": all(stage.settings.federation.secure_sums for stage in stages)}
    if not privacy.epsilon:
        return {"epsilon": None, "delta": None, **secure}
    repeating = [stage for stage in stages if stage.fingerprints and not stage.settings.data.site_folders]
    cells = chain(*(chain(*Task(stage.tasks, stage.domains).cells) for stage in repeating))
    epsilon = privacy.epsilon
    if (uses := max(Counter(cells).values(), default=1)) > 1:
        epsilon = noise.epsilon_of(uses * noise.cost_of(noise.deviation_for(epsilon, privacy.delta)), privacy.delta)
    return {"epsilon": epsilon, "delta": privacy.delta, **secure}
