"""Whose sums each task of ``closed-form`` has, so that a site that was away can add its own later, once."""

from collections.abc import Callable, Iterator
from typing import Any

from can_flower.console import say
from can_flower.data.tasks import Task
from can_flower.head.exchanges import Moments
from can_flower.head.gaussian import Gaussians
from can_flower.messages import Bundle, Payload
from strategies.federation.sites import Requests, Sites

SUMMED = "model/summed"
"""In a method's state, for each task: its stage, and for each site whether each part that it was asked for came."""

Add = Callable[[Moments, Sites, Payload, Requests | None], Gaussians]
"""Asks these sites, or all, for their sums, and gives the stored Gaussians with those added."""


def noting(add: Add) -> Add:
    def add_and_note(question: Moments, sites: Sites, state: Payload, to: Requests | None) -> Gaussians:
        gaussians, new = add(question, sites, state, to), {"stage": sites.roster.delivery.envelope.stage, "sites": {}}
        parts = state.values.setdefault(SUMMED, {}).setdefault(str(sites.task.index), new)["sites"]
        for site in {*(sites.roster.holders if to is None else to), *sites.summed}:
            parts[site] = parts.get(site, {}) | {question.part: site in sites.summed}
        return gaussians

    return add_and_note


def catch_up(add: Add, question: Moments, sites: Sites, state: Payload) -> None:
    """Add what the sites that are here now owe to this stage's earlier tasks. ``add`` must be ``noting``."""
    sites.roster.refresh()
    for task, site, part in list(_debts(state, sites)):
        with sites.looking_back(task):
            owed = question.model_copy(update={"classes": len(task.classes), "part": part})
            state.bundles["gaussians"] = Bundle.of(add(owed, sites, state, {site: Payload()})._asdict())
        if sites.summed:
            say(f"{site} has added what it owed of its sums for task {task.index + 1}.")


def uncounted(values: dict[str, Any]) -> dict[str, list[tuple[str, int]]]:
    """For each site, the stages and tasks that have none of its sums, though it may have sent them."""
    tasks: dict[str, list[tuple[str, int]]] = {}
    for index, entry in values.get(SUMMED, {}).items():
        for site in sorted(site for site, parts in entry["sites"].items() if not any(parts.values())):
            tasks.setdefault(site, []).append((entry["stage"], int(index)))
    return tasks


def _debts(state: Payload, sites: Sites) -> Iterator[tuple[Task, str, str]]:
    roster, now = sites.roster, sites.task
    for index, entry in state.values.get(SUMMED, {}).items():
        if entry["stage"] == roster.delivery.envelope.stage and (end := int(index) + 1) <= now.index:
            task = Task(now.history[:end], now.domain_history[:end])
            for site in sorted(roster.nodes.keys() & roster.holders_of(task.index, task.cells[-1])):
                yield from ((task, site, part) for part in _owed(entry["sites"].get(site, {})))


def _owed(parts: dict[str, bool]) -> list[str]:
    if parts.get("all"):
        return []
    return [part for part, came in parts.items() if not came and part != "all"] if any(parts.values()) else ["all"]
