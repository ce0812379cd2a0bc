"""What every edit does: it opens a finished run and stores the changed one, and ``undo`` takes that back."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from can_flower.console import say, warn
from can_flower.data.tasks import registry
from can_flower.errors import InputError
from can_flower.messages import GAUSSIANS, Payload
from can_flower.models.predictor import serialise, with_named_backbone
from can_flower.storage.files import write_atomically
from server_app.reports.report import write_report
from server_app.runs.directory import RunDirectory, held, opened
from server_app.runs.results import write_results
from server_app.runs.spending import note_undone
from server_app.runs.state import MANIFEST, Change, Manifest, Stage, read_document
from server_app.runs.transactions import REPORT, UNDO, changing, files_of
from strategies.heads.gaussian import GaussianHead

NOT_CALIBRATED_AGAIN = (
    "The temperature and the novelty threshold, if the model has them, are not fitted again. "
    "In a deployment, `evaluate --federation` does that."
)


@contextmanager
def open_finished(path: Path) -> Iterator[RunDirectory]:
    """Lock and open a run that has no task left."""
    with opened(path) as run:
        run.require_finished()
        yield run


def record_edit(run: RunDirectory, change: str, erased: int = 0, **details: Any) -> None:
    """Add the edit to the run's history, and to the list ``mends`` of results.json."""
    entry = {"change": change, **details, "after_task": run.checkpoint.task}
    run.checkpoint.values.setdefault("records", {}).setdefault("mends", []).append(entry)
    about = [details["site"]] if "site" in details else details["classes"]
    run.checkpoint.history.append(Change(kind=change, erased=erased, about=about))


def head_state(run: RunDirectory) -> Payload:
    """Return the stored state, which must have a Gaussian head."""
    if GAUSSIANS not in run.checkpoint.bundles:
        raise InputError(
            f"The model in {run.path} has a trained head, whose classes can only be renamed. "
            "merge and drop need a run with method.head=gaussian, such as one of can-plus or closed-form."
        )
    return Payload(run.checkpoint.values, run.bundles())


def store_head(run: RunDirectory, state: Payload, backbone: str | None, withdrawn: str | None = None) -> None:
    """Store the run with the model that ``state`` gives, and clear the figures of the model that it replaces."""
    checkpoint, settings = run.checkpoint, with_named_backbone(run.manifest.settings, backbone, run.path)
    classifier = GaussianHead(settings, state).stored_model()
    model = serialise(classifier, registry(run.manifest.tasks), settings)
    last = checkpoint.task - 1
    checkpoint.accuracy[last] = [None] * checkpoint.task
    checkpoint.overall_accuracy[last] = checkpoint.top_k_accuracy[last] = checkpoint.task_id_accuracy[last] = None
    checkpoint.evaluation, checkpoint.sites = None, {}
    store(run, run.model_files(last, model), state, withdrawn)
    say(f"The last task's figures are now empty. To measure: {run.command('evaluate')} FOLDER")


def store(
    run: RunDirectory,
    models: Mapping[str, bytes],
    state: Payload | None = None,
    withdrawn: str | None = None,
    *,
    in_passing: bool = False,
) -> None:
    """Put ``run``, as it is in memory, in the place of the one on disk.

    With a ``withdrawn`` site, no earlier model is left, nothing to undo, and none of that site's own files.
    A change ``in_passing`` leaves ``undo`` with the change before it.
    """
    erased = () if withdrawn is None else ("tasks/", f"sites/{withdrawn}/")
    earlier = None if erased else run.path / UNDO if in_passing else run.path
    with changing(run.path, earlier=earlier) as staged:
        new, lasting = RunDirectory(staged, run.manifest, run.checkpoint), run.checkpoint.lasting_files
        new.checkpoint.files = {name: lasting[name] for name in lasting.keys() - models if not name.startswith(erased)}
        for name in files_of(staged):
            if name.startswith(erased):
                (staged / name).unlink()
        for name, model in models.items():
            write_atomically(staged / name, model)
        if state:
            new.checkpoint.bundles = new.put_bundles(state.bundles, run.frozen_backbone())
            new.objects.keep_only(new.checkpoint.digests)
        new.prune_ledgers()
        if (staged / REPORT).exists():
            write_report(run, staged / REPORT)
        new.save_manifest()
        write_results(new, "finished")
        new.record_files()


def undo(path: Path) -> None:
    """Bring back the run as it was before its last ``extend`` or edit, even if the present one is damaged."""
    with held(path):
        if not (path / UNDO).is_dir():
            raise InputError(
                f"There is nothing to undo in {path}. Only the last extend, rename, merge or drop is kept, "
                "and nothing from before an erasure or a withdrawal, or from an earlier release."
            )
        earlier = RunDirectory.open(path / UNDO)
        earlier.check_model()
        for digest in earlier.checkpoint.digests:
            earlier.bundle(digest)
        deployed = earlier.checkpoint.site_states and not files_of(earlier.path, ["sites"])
        with changing(path, start=earlier.path) as staged:
            if earlier.manifest.settings.privacy.epsilon:
                _keep_spending(path, RunDirectory(staged, earlier.manifest, earlier.checkpoint))
        RunDirectory.open(path).clear_cache()
    tasks, classes = earlier.checkpoint.task, len(earlier.classes)
    say(f"The run is as it was before its last change. Tasks: {tasks}. Classes: {classes}.")
    if deployed:
        warn(
            "Deployed sites keep only their latest state, such as a cache, and undo cannot restore it. "
            "A site that has trained since will say so at the next extend, and go on without."
        )


def _keep_spending(path: Path, earlier: RunDirectory) -> None:
    """Record in the earlier run the stage that the one in ``path`` has beyond it, if any."""
    undone: Sequence[Stage | None]
    try:
        undone = read_document(path / MANIFEST, Manifest).stages[len(earlier.manifest.stages) :]
    except (InputError, OSError):
        undone = [None]
    for stage in undone:
        note_undone(earlier, stage)
        write_results(earlier, "finished")
        earlier.record_files()
