"""``run``, ``resume`` and ``extend``, for the command line and for Flower alike."""

import secrets
import shlex
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from flwr.serverapp import Grid

from can_flower.config import Preprocessing, Settings, is_own_backbone
from can_flower.console import say, warn
from can_flower.data.class_names import Naming
from can_flower.data.tasks import registry
from can_flower.errors import FederationError, InputError, ResumableError
from can_flower.imports import require_extra
from can_flower.methods.table import is_own_method, method_of
from can_flower.models.classifier import with_published
from can_flower.models.descriptor import DescriptorOptions
from server_app.reports.report import write_report
from server_app.runs.directory import RunDirectory, locked, opened, require_unused
from server_app.runs.results import results_of, show_results, write_results
from server_app.runs.transactions import RESULTS
from server_app.settings.paths import require_text
from server_app.settings.reading import OPERATIONAL, Layer, as_layer, build, changes, is_fixed
from server_app.training.memory import lowered_batch_sizes, shortage_advice
from server_app.training.runner import Runner
from strategies.federation.attempt import DeadEndError

Runtime = Callable[[Runner], AbstractContextManager[Grid]]
"""Opens the Grid on which a runner reaches its sites."""
OF_A_BACKBONE = ("model.weights", "model.input_size", "model.interpolation", "model.published", "model.adapt")
"""The settings that a new backbone does not take over from the old one."""
WITH_A_BACKBONE = (
    "model.",
    *(f"data.{key}" for key in Preprocessing.model_fields),
    *(f"method.{key}" for key in DescriptorOptions.model_fields),
)
"""The fixed settings that may change together with the backbone."""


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
    """Make a finished run agree with the sites' folders. Bad input, or nothing to do, leaves it as it was."""
    with opened(path) as directory:
        directory.require_finished()
        before = directory.manifest.settings
        _require_named_method(before, overrides)
        carried = as_layer(before) | dict.fromkeys(("tasks.count", "tasks.classes", "tasks.domains", "data.classes"))
        if anew := _is_another_backbone(before, overrides):
            carried = {key: value for key, value in carried.items() if not key.startswith(OF_A_BACKBONE)}
        settings = build([carried, overrides])
        fixed = [key for key in _changes(before, settings) if is_fixed(key, before)]
        if changed := [key for key in fixed if not (anew and key.startswith(WITH_A_BACKBONE))]:
            raise InputError(f"extend cannot change {changed[0]}: the stored model depends on it.")
        _require_named_backbone(settings, overrides)
        naming = Naming(settings.data.spellings, registry(directory.manifest.tasks), directory.manifest.aliases)
        settings = _by_present_names(with_published(settings) if anew else settings, naming)
        return _train(directory, settings, runtime, anew=anew)


def require_named_code(stored: Settings, overrides: Layer) -> None:
    """Refuse a stored run whose method or backbone is code that the caller has not named."""
    _require_named_method(stored, overrides)
    _require_named_backbone(stored, overrides)


def _is_another_backbone(before: Settings, overrides: Layer) -> bool:
    """Return whether ``model.name`` names another network, for a run that can sum its images again.

    A user's own backbone is the same one for as long as its file and its function keep their names.
    """
    old, new = before.model.name, str(overrides.get("model.name", before.model.name))
    is_same = Path(old).name == Path(new).name if is_own_backbone(old) and is_own_backbone(new) else old == new
    return not (is_same or method_of(before).round or before.privacy.epsilon)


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


def _train(directory: RunDirectory, settings: Settings, runtime: Runtime, *, anew: bool = False) -> dict[str, Any]:
    """Train the stage in progress, or else a new one. A finished run stays as it is until its new stage has begun."""
    earlier_tasks = sum(len(stage.tasks) for stage in directory.finished_stages)
    try:
        if settings.report.tensorboard:
            require_extra("tensorboard", "tensorboard")
        runner = Runner(directory, settings, anew=anew)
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
        if isinstance(error, InputError | DeadEndError):
            directory.clear_cache()
        with suppress(OSError):
            write_results(directory, "failed", str(error) or type(error).__name__)
        if has_begun and (explained := _with_way_out(error, directory)):
            raise explained from None
        raise
    if runner.has_worked or _was_cut_short(directory):
        return _conclude(directory)
    directory.clear_cache()
    return results_of(directory, "finished")


def _was_cut_short(directory: RunDirectory) -> bool:
    """Return whether the last stage was killed between its last checkpoint and its results."""
    return directory.manifest.stages[-1].in_ledgers and RESULTS not in directory.checkpoint.files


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
