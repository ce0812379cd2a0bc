"""The settings that differential privacy covers. The server checks them when they are read, and each site again."""

from collections import Counter
from itertools import chain

from can_flower.config import PATCH_NETWORKS, Settings
from can_flower.data.tasks import Cell, Task

UNLISTED = "privacy.epsilon needs a public list of classes, since a site will not say which it has. Give tasks.classes."


def listed_cells(settings: Settings) -> list[Cell]:
    """Those of ``tasks.classes`` and ``tasks.domains``, as often as they are listed."""
    tasks = settings.tasks
    return list(chain(*Task(tasks.classes or [], [[domain] for domain in tasks.domains or []]).cells))


def uncovered(settings: Settings) -> str | None:
    """Why the guarantee would not hold."""
    method, data = settings.method, settings.data
    fitted = "the filters would be fitted to private images"
    twice = [name for (_, name), count in Counter(listed_cells(settings)).items() if count > 1]
    faults = [
        (method.get("name") != "closed-form", f"method.name={method.get('name')}", "only closed-form adds noise"),
        (settings.model.name in PATCH_NETWORKS, f"model.name={settings.model.name}", fitted),
        (method.get("patches"), "method.patches", fitted),
        (method.get("keep_shares"), "method.keep_shares", "a site's noisy sums are no share that could be withdrawn"),
        (data.holdout, "data.holdout", "scores on held-out images get no noise"),
        (data.calibration, "data.calibration", "the sums that calibrate get no noise"),
        (settings.report.alone, "report.alone", "each site's images would be used twice"),
        (twice, f"tasks.classes with {''.join(twice[:1])!r} in two tasks", "its images would be used twice"),
    ]
    for fault, setting, cause in faults:
        if fault:
            return f"privacy.epsilon does not cover {setting}: {cause}."
    return UNLISTED if data.site_folders and not settings.tasks.classes else None
