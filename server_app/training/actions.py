"""``run``, ``resume`` and ``extend``, for the command line and for Flower alike."""

import secrets
import shlex
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid

from can_flower.config import Settings, is_own_backbone
from can_flower.console import say, warn
from can_flower.data.class_names import Naming
from can_flower.data.tasks import registry
from can_flower.errors import FederationError, InputError, ResumableError
from can_flower.imports import require_extra
from can_flower.methods.table import is_own_method
from can_flower.models.classifier import with_published
from server_app.reports.report import write_report
from server_app.runs.directory import RunDirectory, locked, opened, require_unused
from server_app.runs.results import show_results, write_results
from server_app.settings.paths import require_text
from server_app.settings.reading import OPERATIONAL, Layer, as_layer, build, changes, is_fixed
from server_app.training.memory import lowered_batch_sizes, shortage_advice
from server_app.training.runner import Runner
from strategies.federation.attempt import DeadEndError

Runtime = Callable[[Runner], AbstractContextManager[Grid]]
"""Opens the Grid on which a runner reaches its sites."""


def fresh_directory(parent: Path, settings: Settings) -> Path:
    method = settings.method["name"].rpartition(":")[2]
    return parent / "runs" / f"{datetime.now():%Y%m%d-%H%M%S}-{method}-{secrets.token_hex(2)}"


def run(settings: Settings, path: Path, runtime: Runtime) -> dict[str, Any]:
    """Train a new run in ``path``. Bad input leaves nothing there."""
    require_text(str(path), "The run directory")
    require_unused(path)
    settings = _by_present_names(with_published(settings), Naming(settings.data.spellings))
    with locked(path):
        directory = RunDirectory.create(path, settings)
        try:
            return _train(directory, settings, runtime)
        except InputError:
            if not directory.manifest.tasks:
                directory.discard()
                with suppress(OSError):
                    path.rmdir()
            raise


def resume(path: Path, overrides: Layer, runtime: Runtime) -> dict[str, Any]:
    """Finish a run from its last checkpoint."""
    with opened(path) as directory:
        stage = directory.manifest.stages[-1]
        _require_named_method(stage.settings, overrides)
        settings = build([as_layer(stage.settings), overrides])
        lowered = [] if directory.finished else lowered_batch_sizes(stage.settings, settings)
        if changed := [key for key in _changes(stage.settings, settings) if key not in (*OPERATIONAL, *lowered)]:
            allowed = f"It can lower an unfinished run's batch sizes, and change: {', '.join(OPERATIONAL)}"
            raise InputError(f"resume cannot change {changed[0]}. {allowed}.")
        if directory.finished:
            say("The run has no task left to learn.")
            if settings.report.html:
                write_report(directory)
            return _conclude(directory)
        _require_named_backbone(settings, overrides)
        for key in lowered:
            warn(f"{key} is lower from here on, so the result will differ. The run records only the new value.")
        stage.settings = settings
        return _train(directory, settings, runtime)


def extend(path: Path, overrides: Layer, runtime: Runtime) -> dict[str, Any]:
    """Add a stage to a finished run. Bad input leaves the run as it was."""
    with opened(path) as directory:
        directory.require_finished()
        before = directory.manifest.settings
        _require_named_method(before, overrides)
        carried = as_layer(before) | dict.fromkeys(("tasks.count", "tasks.classes", "tasks.domains", "data.classes"))
        settings = build([carried, overrides])
        if changed := [key for key in _changes(before, settings) if is_fixed(key, before)]:
            raise InputError(f"extend cannot change {changed[0]}: the stored model depends on it.")
        _require_named_backbone(settings, overrides)
        naming = Naming(settings.data.spellings, registry(directory.manifest.tasks), directory.manifest.aliases)
        return _train(directory, _by_present_names(settings, naming), runtime)


def _by_present_names(settings: Settings, naming: Naming) -> Settings:
    """Return the settings with each class of ``tasks.classes`` as the run spells it."""
    if not settings.tasks.classes:
        return settings
    names = naming.names_of(registry(settings.tasks.classes))
    classes = [registry([[names[name] for name in task]]) for task in settings.tasks.classes]
    return settings.model_copy(update={"tasks": settings.tasks.model_copy(update={"classes": classes})})


def _changes(before: Settings, after: Settings) -> list[str]:
    """Return the keys that differ. A user's own backbone may move, since another network would not fit the weights."""
    own = is_own_backbone(before.model.name) and is_own_backbone(after.model.name)
    return [key for key in changes(before, after) if not (own and key == "model.name")]


def _require_named_method(stored: Settings, overrides: Layer) -> None:
    """Refuse a stored run whose method is code that the caller has not named. Building its settings imports that."""
    name = stored.method.get("name")
    if is_own_method(name) and overrides.get("method.name") != name:
        naming = _naming_of_code(stored)
        raise InputError(f"This run's method is code, which runs only if you name it. If you trust it, add:{naming}")


def _naming_of_code(settings: Settings) -> str:
    """Return the words by which a command names the run's own method and backbone, each after a space."""
    method, backbone = settings.method.get("name"), settings.model.name
    own = {f"method.name={method}": is_own_method(method), f"model.name={backbone}": is_own_backbone(backbone)}
    return "".join(f" {shlex.quote(naming)}" for naming, is_code in own.items() if is_code)


def _require_named_backbone(settings: Settings, overrides: Layer) -> None:
    if is_own_backbone(settings.model.name) and "model.name" not in overrides:
        naming = shlex.quote(f"model.name={settings.model.name}")
        raise InputError(f"This run's backbone is code, which runs only if you name it. If you trust it, add: {naming}")


def _train(directory: RunDirectory, settings: Settings, runtime: Runtime) -> dict[str, Any]:
    """Train the stage in progress, or else a new one. A finished run stays as it is until its new stage has begun."""
    earlier_tasks = sum(len(stage.tasks) for stage in directory.finished_stages)
    try:
        if settings.report.tensorboard:
            require_extra("tensorboard", "tensorboard")
        runner = Runner(directory, settings)
        say(f"Run directory: {directory.path}")
        if directory.in_progress:
            directory.save_manifest()
        if not earlier_tasks:
            write_results(directory, "running")
        with runtime(runner) as grid:
            runner.drive(grid)
    except BaseException as error:
        has_begun = len(directory.manifest.tasks) > earlier_tasks
        if earlier_tasks and not has_begun:
            directory.clear_cache()
            raise
        with suppress(OSError):
            write_results(directory, "failed", str(error) or type(error).__name__)
        if has_begun and (explained := _with_way_out(error, directory)):
            raise explained from None
        raise
    return _conclude(directory)


def _with_way_out(error: BaseException, directory: RunDirectory) -> Exception | None:
    """Return the error with the commands that resume or undo the stage, if either can help."""
    way_back = f"\nTo take the extension back: {directory.command('undo')}" if directory.undoable else ""
    command = directory.command("resume") + _naming_of_code(directory.manifest.settings)
    if advice := shortage_advice(directory.manifest.settings, error):
        return ResumableError(f"{error}\n{advice}", command, way_back)
    if isinstance(error, InputError | DeadEndError):
        return type(error)(f"{error}{way_back}") if way_back else None
    if isinstance(error, FederationError | OSError):
        return ResumableError(str(error), command, way_back)
    return None


def _conclude(directory: RunDirectory) -> dict[str, Any]:
    directory.clear_cache()
    results = write_results(directory, "finished")
    directory.record_files()
    show_results(results)
    say(f"Finished: {directory.path}")
    return results
