"""What every mend does: it opens a finished run, and stores the changed one."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from can_flower.console import say
from can_flower.data.tasks import registry
from can_flower.errors import InputError
from can_flower.messages import GAUSSIANS, Payload
from can_flower.models.predictor import serialise, with_named_backbone
from can_flower.storage.files import write_atomically
from can_flower.storage.model_file import MODEL_FILE
from server_app.reports.report import write_report
from server_app.runs.directory import RunDirectory, model_after, opened
from server_app.runs.results import write_results
from server_app.runs.transactions import REPORT, changing, files_of
from strategies.heads.gaussian import GaussianHead

CALIBRATION = "The temperature and the novelty threshold, if the model has them, are not fitted again."


@contextmanager
def mending(path: Path) -> Iterator[RunDirectory]:
    with opened(path) as run:
        run.require_finished()
        yield run


def note(run: RunDirectory, change: str, **details: Any) -> None:
    """Add to the list ``mends`` of results.json."""
    entry = {"change": change, **details, "after_task": run.checkpoint.task}
    run.checkpoint.values.setdefault("records", {}).setdefault("mends", []).append(entry)


def head_state(run: RunDirectory) -> Payload:
    if GAUSSIANS not in run.checkpoint.bundles:
        raise InputError(
            f"The model in {run.path} has a trained head, whose classes can only be renamed. "
            "merge and drop need a run with method.head=gaussian, such as one of can-plus or closed-form."
        )
    return Payload(run.checkpoint.values, run.bundles())


def store_head(run: RunDirectory, state: Payload, backbone: str | None, withdrawn: str | None = None) -> None:
    """Store the run with the model that ``state`` gives. No figure of the model before it stays current."""
    checkpoint, settings = run.checkpoint, with_named_backbone(run.manifest.settings, backbone, run.path)
    model = run.without_retired(
        serialise(GaussianHead(settings, state).stored_model(), registry(run.manifest.tasks), settings)
    )
    last = checkpoint.task - 1
    checkpoint.accuracy[last], checkpoint.overall_accuracy[last] = [None] * checkpoint.task, None
    checkpoint.top_k_accuracy[last] = checkpoint.task_id_accuracy[last] = None
    checkpoint.evaluation, checkpoint.sites = None, {}
    store(run, {MODEL_FILE: model, model_after(last): model}, state, withdrawn)
    say(f"The last task's figures are now empty. To measure: {run.command('evaluate')} FOLDER")


def store(
    run: RunDirectory, models: Mapping[str, bytes], state: Payload | None = None, withdrawn: str | None = None
) -> None:
    """Put ``run``, as it is in memory, in the place of the one on disk.

    With a ``withdrawn`` site, no earlier model is left, nothing to undo, and none of that site's own files.
    """
    erased = () if withdrawn is None else ("tasks/", f"sites/{withdrawn}/")
    with changing(run.path, undoable=not erased) as staged:
        new, lasting = RunDirectory(staged, run.manifest, run.checkpoint), run.checkpoint.lasting_files
        new.checkpoint.files = {name: lasting[name] for name in lasting.keys() - models if not name.startswith(erased)}
        for name in files_of(staged):
            if name.startswith(erased):
                (staged / name).unlink()
        for name, model in models.items():
            write_atomically(staged / name, model)
        if state:
            new.checkpoint.bundles = {name: new.objects.put(bundle) for name, bundle in state.bundles.items()}
            new.objects.keep_only([new.checkpoint.model, *new.checkpoint.bundles.values()])
        if (staged / REPORT).exists():
            write_report(run, staged / REPORT)
        new.save_manifest()
        write_results(new, "finished")
        new.record_files()
