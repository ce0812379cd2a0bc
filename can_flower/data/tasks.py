"""Classes, the order in which they arrive, and the task at hand."""

import difflib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, product

import numpy as np

from can_flower.config import MAXIMUM_CLASSES, Settings
from can_flower.errors import InputError, suggestion

Cell = tuple[str, str]
"""A domain and a class. Images that are not sorted by domain have the domain ``""``."""


def path_of(cell: Cell) -> str:
    """Spell a cell as ``domain/class``, or as the class alone."""
    return "/".join(filter(None, cell))


def registry(tasks: Sequence[Sequence[str]]) -> list[str]:
    """List the class names in order of first appearance. A name's position is its label for ever."""
    return list(dict.fromkeys(chain.from_iterable(tasks)))


@dataclass(frozen=True)
class Task:
    """The task being learnt. ``history`` has the class names of each task up to and including it."""

    history: list[list[str]]
    domain_history: list[list[str]] = field(default_factory=list)
    """Each task's domains. A task without any takes images that are not sorted by domain."""

    @property
    def index(self) -> int:
        return len(self.history) - 1

    @property
    def domains(self) -> list[str]:
        return self.domain_history[-1] if self.domain_history else []

    @cached_property
    def all_cells(self) -> list[Cell]:
        """The cells of every task so far, each once."""
        return list(dict.fromkeys(chain(*self.cells)))

    @cached_property
    def cells(self) -> list[list[Cell]]:
        """For each task so far, the images that it is about."""
        domains = self.domain_history or [[] for _ in self.history]
        return [list(product(each or [""], names)) for each, names in zip(domains, self.history, strict=True)]

    @cached_property
    def names(self) -> list[str]:
        """Every class so far, by label."""
        return registry(self.history)

    @cached_property
    def labels(self) -> dict[str, int]:
        return {name: label for label, name in enumerate(self.names)}

    @cached_property
    def classes(self) -> list[int]:
        """The labels of this task's images. Some may be old."""
        return [self.labels[name] for name in self.history[-1]]

    @cached_property
    def old_count(self) -> int:
        """How many classes the model knew before this task."""
        return len(registry(self.history[:-1]))

    @cached_property
    def old_tasks(self) -> list[range]:
        """For each earlier task, the labels that it introduced."""
        ends = [len(registry(self.history[:task])) for task in range(len(self.history))]
        return list(map(range, ends, ends[1:]))


def class_order(names: Sequence[str], seed: int) -> list[str]:
    """Shuffle as TARGET and LANDER do, with NumPy's legacy generator."""
    return [names[index] for index in np.random.RandomState(seed).permutation(len(names))]


def split_evenly(names: Sequence[str], count: int) -> list[list[str]]:
    """Split names into so many consecutive blocks. The earlier ones take the remainder."""
    return [[names[index] for index in block] for block in np.array_split(range(len(names)), count)]


def merge_names(offers: Mapping[str, Sequence[str]]) -> list[str]:
    """List the names that the sites hold between them: in their own order if all have the same, and else sorted."""
    lists = [list(names) for names in offers.values()]
    return lists[0] if all(names == lists[0] for names in lists) else sorted(set(chain(*lists)))


def require_distinct_domains(offers: Mapping[str, Sequence[str]], known: Sequence[str]) -> None:
    """Refuse domains whose names differ only in case or edge spaces."""
    spellings: dict[str, tuple[str, str]] = {}
    for holder, names in [("the run so far", known), *sorted(offers.items())]:
        for name in names:
            first, first_holder = spellings.setdefault(name.strip().casefold(), (name, holder))
            if first != name:
                pair = f"The domains {first!r} ({first_holder}) and {name!r} ({holder})"
                advice = "Rename one: to the same name if they are one domain, or else to another."
                raise InputError(f"{pair} differ only in case or spaces. {advice}")


def plan_tasks(offered: Sequence[str], settings: Settings, learnt: Sequence[str] = ()) -> list[list[str]]:
    """Divide the classes on offer into tasks. Those in ``learnt`` join none unless the settings list them."""
    if listed := settings.tasks.classes:
        if absent := sorted(set(registry(listed)) - set(offered)):
            hint = suggestion(absent[0], offered) if difflib.get_close_matches(absent[0], offered) else ""
            raise InputError(f"tasks.classes names {absent[0]!r}, and no site has images of it.{hint}")
        return listed
    count = settings.tasks.count or 1
    limit = settings.data.classes
    order = class_order(offered, settings.data.order_seed) if count > 1 or limit else offered
    excluded = set(learnt)
    names = [name for name in order if name not in excluded][:limit]
    if not names:
        raise InputError("The data holds no class that is left to learn. Give data.path=NEW.")
    if len(names) < count:
        raise InputError(f"tasks.count is {count}, but there are only {len(names)} classes to learn.")
    if len(names) > MAXIMUM_CLASSES:
        raise InputError(f"There are {len(names):,} classes; the limit is {MAXIMUM_CLASSES:,}.")
    return split_evenly(names, count)


def plan_domains(
    offered: Mapping[str, Sequence[str]], settings: Settings, learnt: Sequence[str] = ()
) -> tuple[list[list[str]], list[list[str]]]:
    """Return each task's classes and its domain. Domains in ``learnt`` come only if the settings list them."""
    domains = settings.tasks.domains or [domain for domain in sorted(offered) if domain not in learnt]
    if not domains:
        raise InputError("The data holds no domain that is left to learn. Give data.path=NEW, or tasks.domains.")
    for domain in domains:
        if domain not in offered:
            raise InputError(f"tasks.domains names {domain!r}, and no site has it.{suggestion(domain, offered)}")
    names = sorted(set(chain(*(offered[domain] for domain in domains))))
    if len(names) > MAXIMUM_CLASSES:
        raise InputError(f"There are {len(names):,} classes; the limit is {MAXIMUM_CLASSES:,}.")
    kept = set(class_order(names, settings.data.order_seed)[: settings.data.classes])
    tasks = settings.tasks.classes or [sorted(kept.intersection(offered[domain])) for domain in domains]
    for domain, classes in zip(domains, tasks, strict=True):
        if not classes:
            raise InputError(f"data.classes leaves no class of the domain {domain!r}.")
        if absent := sorted(set(classes) - set(offered[domain])):
            raise InputError(f"tasks.classes names {absent[0]!r}, and no site has images of it in {domain!r}.")
    return tasks, [[domain] for domain in domains]


def listed_cells(settings: Settings) -> list[Cell]:
    """Return the cells of ``tasks.classes`` and ``tasks.domains``, as often as they are listed."""
    tasks = Task(settings.tasks.classes or [], [[domain] for domain in settings.tasks.domains or []])
    return [cell for cells in tasks.cells for cell in cells]
