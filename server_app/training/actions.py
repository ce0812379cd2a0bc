"""``run``, ``resume`` and ``extend``, for the command line and for Flower alike."""

import secrets
import shlex
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid

from can_flower.config import Published, Settings, is_own_backbone
from can_flower.console import say, warn
from can_flower.data.tasks import registry
from can_flower.errors import FederationError, InputError, ResumableError
from can_flower.imports import require_extra
from can_flower.models.classifier import with_published
from server_app.editing.names import check_new_classes
from server_app.methods import find_method
from server_app.reports.report import write_report
from server_app.runs.directory import RunDirectory, locked, opened, require_unused
from server_app.runs.results import show_results, write_results
from server_app.runs.state import Stage
from server_app.runs.transactions import changing
from server_app.settings.reading import OPERATIONAL, Layer, as_layer, build, changes, require_text
from server_app.training import shortage
from server_app.training.runner import Runner

Runtime = Callable[[Runner], AbstractContextManager[Grid]]
"""Opens the Grid on which a runner reaches its sites."""

FROZEN = (
    *("method.name", "method.head", "method.descriptor", "method.mirror", "method.random_features"),
    *("model.name", "model.input_size", "model.interpolation", "model.weights", "model.hidden_layers"),
    *("model.published", *Published.dotted_keys("model.published.")),
    *("data.image_size", "data.mean", "data.std", "data.bits", "report.top_k", "method.patches"),
    *("method.unit_length", "privacy.epsilon", "privacy.delta"),
)


class Extension(RunDirectory):
    """A run with a new stage. As that is first stored, the run as it was is kept for ``undo``."""

    def save_manifest(self) -> None:
        if self.planned:
            return super().save_manifest()
        check_new_classes(self)
        with changing(self.path, undoable=True) as staged:
            RunDirectory(staged, self.manifest, self.checkpoint).save_manifest()
        self.planned = True


def fresh_directory(parent: Path, settings: Settings) -> Path:
    method = settings.method["name"].rpartition(":")[2]
    return parent / "runs" / f"{datetime.now():%Y%m%d-%H%M%S}-{method}-{secrets.token_hex(2)}"


def run(settings: Settings, path: Path, runtime: Runtime) -> dict[str, Any]:
    require_text(str(path), "The run directory")
    require_unused(path)
    settings = with_published(settings)
    with locked(path):
        directory = RunDirectory.create(path, settings)
        try:
            return _carry_out(directory, runtime)
        except InputError:
            if not directory.manifest.tasks:
                directory.discard()
                with suppress(OSError):
                    path.rmdir()
            raise


def resume(path: Path, overrides: Layer, runtime: Runtime) -> dict[str, Any]:
    with opened(path) as directory:
        stage = directory.manifest.stages[-1]
        settings = build([as_layer(stage.settings), overrides])
        lowered = [] if directory.finished else shortage.lowered(stage.settings, settings)
        if changed := [key for key in _changes(stage.settings, settings) if key not in (*OPERATIONAL, *lowered)]:
            allowed = f"It can lower an unfinished run's batch sizes, and change: {', '.join(OPERATIONAL)}"
            raise InputError(f"resume cannot change {changed[0]}. {allowed}.")
        if directory.finished:
            say("The run has no task left to learn.")
            if settings.report.html:
                write_report(directory)
            return _conclude(directory)
        _require_named(settings, overrides)
        for key in lowered:
            warn(f"{key} is lower from here on, so the result will differ. The run records only the new value.")
        stage.settings = settings
        return _carry_out(directory, runtime)


def extend(path: Path, overrides: Layer, runtime: Runtime) -> dict[str, Any]:
    """The manifest gains the new stage only once its tasks are known, so bad input leaves the run as it was."""
    with opened(path) as directory:
        directory.require_finished()
        before = directory.manifest.settings
        carried = as_layer(before) | dict.fromkeys(("tasks.count", "tasks.classes", "tasks.domains", "data.classes"))
        settings = build([carried, overrides])
        frozen = (*FROZEN, *(f"method.{key}" for key in find_method(before.method["name"]).strategy_class.FROZEN))
        if changed := [key for key in _changes(before, settings) if key in frozen]:
            raise InputError(f"extend cannot change {changed[0]}: the stored model depends on it.")
        _require_named(settings, overrides)
        directory.manifest.stages.append(Stage(settings=_by_present_names(settings, directory.manifest.aliases)))
        return _carry_out(Extension(path, directory.manifest, directory.checkpoint), runtime)


def _by_present_names(settings: Settings, aliases: dict[str, str]) -> Settings:
    if not settings.tasks.classes:
        return settings
    classes = [registry([[aliases.get(name, name) for name in task]]) for task in settings.tasks.classes]
    return settings.model_copy(update={"tasks": settings.tasks.model_copy(update={"classes": classes})})


def _changes(before: Settings, after: Settings) -> list[str]:
    """A user's own backbone may have moved. If it is another network, the run's weights will not fit it."""
    own = is_own_backbone(before.model.name) and is_own_backbone(after.model.name)
    return [key for key in changes(before, after) if not (own and key == "model.name")]


def _require_named(settings: Settings, overrides: Layer) -> None:
    if is_own_backbone(settings.model.name) and "model.name" not in overrides:
        naming = shlex.quote(f"model.name={settings.model.name}")
        raise InputError(f"This run's backbone is code, which runs only if you name it. If you trust it, add: {naming}")


def _carry_out(directory: RunDirectory, runtime: Runtime) -> dict[str, Any]:
    stages = directory.manifest.stages
    try:
        if directory.manifest.settings.report.tensorboard:
            require_extra("tensorboard", "tensorboard")
        runner = Runner(directory, time.monotonic())
        say(f"Run directory: {directory.path}")
        if stages[-1].tasks:
            directory.save_manifest()
        if len(stages) == 1:
            write_results(directory, "running")
        with runtime(runner) as grid:
            runner.drive(grid)
    except BaseException as error:
        if len(stages) == 1 or directory.planned:
            with suppress(OSError):
                write_results(directory, "failed", str(error) or type(error).__name__)
        else:
            directory.clear_cache()
        if not directory.planned:
            raise
        way_back = f"\nTo take the extension back: {directory.command('undo')}" if directory.undoable else ""
        advice = f"\n{shortage.advice(stages[-1].settings, error)}" if shortage.is_shortage(error) else ""
        if advice or isinstance(error, FederationError | OSError):
            raise ResumableError(f"{error}{advice}", directory.command("resume"), way_back) from None
        if isinstance(error, InputError) and way_back:
            raise type(error)(f"{error}{way_back}") from None
        raise
    return _conclude(directory)


def _conclude(directory: RunDirectory) -> dict[str, Any]:
    directory.clear_cache()
    results = write_results(directory, "finished")
    directory.record_files()
    show_results(results)
    say(f"Finished: {directory.path}")
    return results
