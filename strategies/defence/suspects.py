"""The record of which sites look wrong, and of what the defence did about it, kept in the strategy's state."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from can_flower.messages import Tensors

SUSPECTS = "model/suspects"
"""By site and rule: the first ``reason``, the numbers of the ``tasks``, and whether it ``excludes`` the site.

A masked group stands under the name of its contribution, and each of its entries lists its ``sites``."""
DEFENDED = "model/defended"
"""By site, how many of its replies were ``left_out`` and how many ``reduced``."""


class Finding(NamedTuple):
    """Why a site looks wrong. ``rule`` tells one fault from another, and ``reason`` may hold figures."""

    rule: str
    reason: str
    excludes: bool = True
    outcome: str = "It is left out of the rest of this task."
    """What the defence does about it."""


Rule = Callable[[str, Tensors], Finding | None]
"""Says why one site's answer cannot be true, if it cannot."""


def record(values: dict[str, Any], site: str, finding: Finding, task: int, group: Sequence[str] = ()) -> bool:
    """Record a finding against a site, or the ``group`` of that name, and return whether it is new in this task."""
    fresh = {"reason": finding.reason, "excludes": finding.excludes, "tasks": []}
    if group:
        fresh["sites"] = list(group)
    tasks = values.setdefault(SUSPECTS, {}).setdefault(site, {}).setdefault(finding.rule, fresh)["tasks"]
    if task in tasks:
        return False
    tasks.append(task)
    return True


def excluded(values: Mapping[str, Any], task: int) -> set[str]:
    """Return the sites that a finding excludes from this task, and the groups with all their sites."""
    return {
        name
        for suspect, rules in values.get(SUSPECTS, {}).items()
        for each in rules.values()
        if each["excludes"] and task in each["tasks"]
        for name in (suspect, *each.get("sites", ()))
    }


def tally(values: dict[str, Any], site: str, what: str) -> None:
    """Count one more reply of this site as ``left_out`` or as ``reduced``."""
    values.setdefault(DEFENDED, {}).setdefault(site, {"left_out": 0, "reduced": 0})[what] += 1


def suspects_of(values: Mapping[str, Any]) -> dict[str, str]:
    """Return each suspect's reasons as one text, in order of task."""

    def sentence(entry: Mapping[str, Any]) -> str:
        tasks = sorted(entry["tasks"])
        return f"In task{'s' * (len(tasks) > 1)} {', '.join(map(str, tasks))}, {entry['reason']}."

    return {
        site: " ".join(map(sentence, sorted(rules.values(), key=lambda each: (min(each["tasks"]), each["reason"]))))
        for site, rules in sorted(values.get(SUSPECTS, {}).items())
    }


def reduced(values: Mapping[str, Any]) -> set[str]:
    """Return the sites of which some reply has counted for less than it said, alone or in a group."""
    return {site for name, own in values.get(DEFENDED, {}).items() if own["reduced"] for site in name.split(" + ")}
