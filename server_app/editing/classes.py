"""``classes``: rename, merge and drop."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from can_flower.config import normal_name
from can_flower.console import printable, say, warn
from can_flower.data.class_names import Naming
from can_flower.data.tasks import registry
from can_flower.errors import InputError
from can_flower.head import gaussian
from can_flower.messages import DROPPED, GAUSSIANS, MERGED
from can_flower.methods.table import is_own_method, method_of
from can_flower.storage.edition import MODEL_FILE
from can_flower.storage.model_file import model_bytes, read_as_stored
from server_app.editing import names
from server_app.editing.edits import NOT_CALIBRATED_AGAIN, head_state, open_finished, record_edit, store, store_head
from server_app.runs.directory import RunDirectory
from server_app.runs.transactions import files_of
from strategies.heads.state import GaussianState


def rename(path: Path, old: str, new: str) -> None:
    """Rename a class in the manifest and in every stored model."""
    with open_finished(path) as run:
        old, new = names.find_class(run, old), normal_name(new)
        _require_usable_name(run, old, new)
        earlier_owner = run.manifest.naming(run.manifest.settings).find(new) or old
        models = {}
        for file in (MODEL_FILE, *(name for name in files_of(path, ["tasks"]) if name.endswith(MODEL_FILE))):
            description, weights = read_as_stored(path / file)
            if old in description["classes"] and new not in description["classes"]:
                description["classes"] = [new if name == old else name for name in description["classes"]]
                models[file] = model_bytes(description, weights)
        names.name_labels(run, {old: new})
        names.redirect_folders(run.manifest, {old: new})
        record_edit(run, "rename", classes=[old, new])
        store(run, models)
    say(f"{old!r} is now {new!r}. Images under either name will find it.")
    if earlier_owner != old:
        warn(f"Images under {new!r} no longer find {earlier_owner!r}. Rename any folder that still means that class.")


def merge(path: Path, name: str, others: Sequence[str], backbone: str | None = None) -> None:
    """Make the other classes part of the class ``name`` in a Gaussian head."""
    with open_finished(path) as run:
        group = [names.find_class(run, each) for each in (name, *others)]
        if len(set(group)) < len(group):
            raise InputError(f"merge needs different classes, and has {max(group, key=group.count)!r} twice.")
        name, *others = group
        state, tasks = head_state(run), run.manifest.tasks
        # The label that came first goes on, so that every task with one of the classes can have it.
        first, *rest = sorted(group, key=lambda each: [each in task for task in tasks].index(True))
        kept, *folded = map(registry(tasks).index, (first, *rest))
        GaussianState(state).change(partial(gaussian.fold, into=kept, others=folded))
        state.values[MERGED] = [*state.values.get(MERGED, ()), *([label, kept] for label in folded)]
        retired = names.retire(run, rest, "merged")
        names.name_labels(run, {first: name} | retired, dict.fromkeys(rest, name))
        names.redirect_folders(run.manifest, dict.fromkeys(others, name))
        record_edit(run, "merge", classes=group, accuracy_before=run.checkpoint.overall_accuracy[-1])
        store_head(run, state, backbone)
    say(f"{name!r} now includes {', '.join(map(repr, others))}. Images under any of these names will find it.")
    _say_what_stays(run, "still tell the classes apart")


def drop(path: Path, name: str, backbone: str | None = None) -> None:
    """Take a class out of a Gaussian head."""
    with open_finished(path) as run:
        name, state = names.find_class(run, name), head_state(run)
        state.values[DROPPED] = dropped = [*GaussianState(state).dropped, registry(run.manifest.tasks).index(name)]
        if not any(count for label, count in enumerate(GaussianState(state).counts) if label not in dropped):
            raise InputError(f"{name!r} is the only class that the model can predict, so it cannot be dropped.")
        names.name_labels(run, names.retire(run, [name], "dropped"))
        record_edit(run, "drop", classes=[name], accuracy_before=run.checkpoint.overall_accuracy[-1])
        store_head(run, state, backbone)
    say(f"{name!r} is dropped. The covariance that all classes share keeps its scatter, and the checkpoint its mean.")
    _say_what_stays(run, "keep what was learnt of it")


def _require_usable_name(run: RunDirectory, old: str, new: str) -> None:
    if new == old:
        raise InputError(f"The class is named {new!r} already.")
    if not new or new != new.strip() or new != printable(new) or "\n" in new:
        raise InputError(f"{new!r} is empty, or has control characters or a space at one end. Choose another name.")
    if taken := Naming(classes=[name for name in registry(run.manifest.tasks) if name != old]).find(new):
        can_merge = GAUSSIANS in run.checkpoint.bundles and taken not in run.retired
        advice = "To make them one class, use merge." if can_merge else "Choose another name."
        raise InputError(f"The run has a class {taken!r} already. {advice}")


def _say_what_stays(run: RunDirectory, fate: str) -> None:
    settings = run.manifest.settings
    if is_own_method(settings.method.get("name")) or method_of(settings).round:  # Unnamed code is not imported.
        say(f"Only the published head has changed. The backbone and the method's state, at the sites too, {fate}.")
    if run.checkpoint.task > 1:
        say("The models of earlier tasks, in tasks/, stay as they were.")
    say(NOT_CALIBRATED_AGAIN)
