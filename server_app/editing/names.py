"""Class names, wherever a run keeps them.

A label never changes, since teachers, pools and the sites' own state go by label. A class that leaves the model is
*retired*: its label stays in training under a name that no folder has, and the published head has no row for it.
"""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

from can_flower.config import normal_name
from can_flower.data.class_names import Naming
from can_flower.data.tasks import registry
from can_flower.errors import InputError, suggestion
from can_flower.messages import RETIRED
from server_app.runs.directory import RunDirectory
from server_app.runs.state import Manifest, Stage

Names = Mapping[str, str]
"""From a name to a new one. A name that is not a key stays."""


def find_class(run: RunDirectory, typed: str) -> str:
    """Return the model's class of this name, or refuse the name with a hint."""
    name = normal_name(typed)
    if found := Naming(classes=run.classes).find(name):
        return found
    now = run.manifest.naming(run.manifest.settings).find(name)
    hint = f" It is now {now!r}." if now in run.classes else suggestion(name, run.classes)
    raise InputError(f"The model in {run.path} has no class {name!r}.{hint}")


def retire(run: RunDirectory, names: Sequence[str], cause: str) -> dict[str, str]:
    """Mark these classes as retired, and return the placeholder name that each one's label gets."""
    taken, retired = {*registry(run.manifest.tasks), *run.manifest.aliases}, {}
    for name in names:
        choices = (f"{name} ({cause}{f', {number}' if number > 1 else ''})" for number in count(1))
        retired[name] = next(choice for choice in choices if choice not in taken)
    run.checkpoint.values[RETIRED] = [*run.retired, *retired.values()]
    return retired


def name_labels(run: RunDirectory, names: Names, merged: Names | None = None) -> None:
    """Give labels new names. A task with a class of ``merged`` also gets the class that now has its images."""

    def named(task: list[str]) -> list[str]:
        heirs = [merged[name] for name in task if name in merged] if merged else []
        return registry([[names.get(name, name) for name in task], heirs])

    for stage in run.manifest.stages:
        stage.tasks = list(map(named, stage.tasks))
        if listed := stage.settings.tasks.classes:
            tasks = stage.settings.tasks.model_copy(update={"classes": list(map(named, listed))})
            stage.settings = stage.settings.model_copy(update={"tasks": tasks})
    if experts := run.checkpoint.values.get("records", {}).get("experts"):
        experts[:] = [_with_renamed_keys(each, names) if isinstance(each, dict) else each for each in experts]
    if evaluation := run.checkpoint.evaluation:
        evaluation["classes"] = _with_renamed_keys(evaluation["classes"], names)
        confusion = {true: _with_renamed_keys(row, names) for true, row in evaluation["confusion"].items()}
        evaluation["confusion"] = _with_renamed_keys(confusion, names)


def redirect_folders(manifest: Manifest, names: Names) -> None:
    """Make images under the old names count for the new ones. A class's present name is never an alias."""
    aliases = {old: names.get(now, now) for old, now in manifest.aliases.items()} | dict(names)
    manifest.aliases = {old: now for old, now in aliases.items() if old not in names.values()}
    latest: dict[Any, dict[str, int]] = {}
    for stage in manifest.stages:
        stage.fingerprints = _renamed_fingerprints(stage, latest.setdefault(stage.place, {}), names)


def _renamed_fingerprints(stage: Stage, latest: dict[str, int], names: Names) -> dict[str, int]:
    """Return the stage's fingerprints under the new names. A class of several folders has the sum of their checksums.

    ``latest`` gathers the fingerprints of the stages so far.
    """
    data = stage.settings.data

    def renamed(key: str) -> str:
        *site_and_domain, name = key.split("/", data.site_folders + data.domains)
        return "/".join([*site_and_domain, names.get(name, name)])

    latest |= stage.fingerprints
    sums = dict.fromkeys(map(renamed, stage.fingerprints), 0)
    for key, checksum in latest.items():
        if renamed(key) in sums:
            sums[renamed(key)] += checksum
    return sums


def _with_renamed_keys(table: Mapping[str, Any], names: Names) -> dict[str, Any]:
    return {names.get(name, name): value for name, value in table.items()}


def check_new_classes(run: RunDirectory, tasks: list[list[str]]) -> None:
    """Refuse an extension's class that would pass for a retired label."""
    for name in registry(tasks):
        if name in run.retired:
            raise InputError(f"{name!r} is the run's own name for a class that has left the model. Choose another.")
