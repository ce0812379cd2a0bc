"""What a private run has cost an image, over its stages and over those that were undone."""

from collections import Counter
from itertools import chain

from can_flower.data.tasks import Cell, Task
from can_flower.privacy import noise
from server_app.runs.directory import RunDirectory
from server_app.runs.state import Stage

UNDONE = "model/undone"
"""In a checkpoint's values: for each undone stage, the number of stages that it came ``after``, and its ``cells``.
Those are null if its manifest was damaged."""


def epsilon_spent(run: RunDirectory) -> float | None:
    """Return the most that the sites may have charged one image for this run, or ``None`` if it has no noise."""
    privacy = run.manifest.settings.privacy
    if not privacy.epsilon or (uses := _most_uses(run)) == 1:
        return privacy.epsilon
    cost = noise.cost_of(noise.deviation_for(privacy.epsilon, privacy.delta))
    return noise.epsilon_of(uses * cost, privacy.delta)


def note_undone(run: RunDirectory, stage: Stage | None) -> None:
    """Record a stage that followed the run's last, or ``None`` for an unknown one. Sites cannot take it back."""
    entry = {"after": len(run.manifest.stages), "cells": sorted(_cells_of(stage, run)) if stage else None}
    run.checkpoint.values.setdefault(UNDONE, []).append(entry)


def _most_uses(run: RunDirectory) -> int:
    """Return in how many stages one image may have been summed.

    A site gives an image to one of the stages that stand. In earlier releases, partitions gave it to each of them.
    """
    undone = run.checkpoint.values.get(UNDONE, [])
    uses: Counter[Cell] = Counter()
    first_undone: dict[Cell, int] = {}
    for entry in undone:
        for cell in {_present(cell, run) for cell in entry["cells"] or ()}:
            uses[cell] += 1
            first_undone.setdefault(cell, entry["after"])
    own: set[Cell] = set()
    for index, stage in enumerate(run.manifest.stages):
        cells = _cells_of(stage, run)
        if stage.fingerprints and not (stage.settings.data.site_folders or stage.in_ledgers):
            uses.update(cells)
        else:  # The images of an earlier stage were not in an undone one.
            own |= {cell for cell in cells if first_undone.get(cell, 0) <= index}
    uses.update(own)
    return max(uses.values(), default=1) + sum(entry["cells"] is None for entry in undone)


def _cells_of(stage: Stage, run: RunDirectory) -> set[Cell]:
    return {_present(cell, run) for cell in chain(*Task(stage.tasks, stage.domains).cells)}


def _present(cell: Cell, run: RunDirectory) -> Cell:
    """Return the cell under the name that its folder has now. A retired class's placeholder starts with its own."""
    domain, name = cell
    if name in run.retired:
        name = name.rpartition(" (")[0]
    return domain, run.manifest.aliases.get(name, name)
