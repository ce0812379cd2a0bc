"""``evaluate --federation``: a finished run's model, scored and if need be calibrated by the sites."""

from pathlib import Path
from typing import Any

from can_flower.config import Settings, is_own_backbone
from can_flower.console import say, warn
from can_flower.data.split import DataSplit
from can_flower.data.tasks import Task
from can_flower.errors import InputError
from can_flower.messages import CALIBRATION, Payload
from can_flower.models.classifier import Classifier
from can_flower.models.predictor import Predictor, serialise
from server_app.editing.edits import open_finished, store
from server_app.runs.directory import RunDirectory
from server_app.runs.state import Change
from server_app.settings.reading import OPERATIONAL, Layer, as_layer, build, changes
from server_app.training.actions import Runtime, require_named_code
from server_app.training.evaluator import Outcome, accuracies_of, emptied_tasks, score_at_sites
from server_app.training.runner import Runner
from server_app.training.trainer import Trainer
from strategies.heads.calibrating import calibrate, calibrated
from strategies.heads.gaussian import GaussianHead

NOTHING_TO_SCORE = (
    "The sites have too few pictures to score on, for method.minimum_count={}. "
    "Each needs a test/ folder beside train/, unless the run holds some of its pictures out (data.holdout)."
)


def evaluate_at_sites(path: Path, overrides: Layer, runtime: Runtime) -> dict[str, Any]:
    """Return the model's figures on the sites' test pictures, or at a site without any on those that it holds out.

    After a mend, the same pictures calibrate the model again, and the run keeps the figures.
    """
    with open_finished(path) as run:
        runner = Runner(run, _settings(run, overrides))
        trainer, task = runner.trainer, Task(run.manifest.tasks, run.manifest.domains)
        held_out = min(stage.held_back for stage in run.manifest.since_last_backbone)
        with runtime(runner) as grid, trainer.connected(grid, DataSplit(scoring=held_out)) as roster:
            roster.task = task
            roster.delivery.envelope.on_tests = True
            for name in [name for name, site in roster.descriptions.items() if site.lost]:
                warn(f"{name} has lost its ledger, which says what it holds out. It is left out.")
                roster.refuse(name)
            model = _published_model(trainer)
            is_mended = _is_mended(run)
            is_calibrated = is_mended and _calibrate_again(model, trainer)
            outcome = score_at_sites(model, task, trainer.sites)
        if not (summary := outcome.evaluation):
            raise InputError(NOTHING_TO_SCORE.format(trainer.settings.method["minimum_count"]))
        summary["classes"] = {name: each for name, each in summary["classes"].items() if name not in run.retired}
        if is_mended:
            _store(trainer, model if is_calibrated else None, task, outcome)
    return summary | {"unknown_classes": {}, "skipped": []}


def _settings(run: RunDirectory, overrides: Layer) -> Settings:
    """Return the run's settings, with scores at the sites allowed."""
    stored = run.manifest.settings
    if stored.privacy.epsilon:
        raise InputError("In a private run nothing but noisy sums may leave a site. Give evaluate a FOLDER instead.")
    require_named_code(stored, overrides)
    settings = build([as_layer(stored), overrides])
    allowed = (*OPERATIONAL, "federation.sites", *(["model.name"] if is_own_backbone(stored.model.name) else []))
    if changed := [key for key in changes(stored, settings) if key not in allowed]:
        raise InputError(f"evaluate cannot change {changed[0]}.")
    data = settings.data.model_copy(update={"holdout": settings.data.holdout or None})
    return settings.model_copy(update={"data": data})


def _published_model(trainer: Trainer) -> Classifier:
    """Return the run's model, with a row for every label."""
    if isinstance(trainer.head, GaussianHead):
        return trainer.head.stored_model()
    name = trainer.settings.model.name
    return Predictor.load(trainer.run.path, backbone=name if is_own_backbone(name) else None).model


def _is_mended(run: RunDirectory) -> bool:
    """Return whether an edit has changed the head since it was last scored."""
    edits = run.checkpoint.values.get("records", {}).get("mends", [])
    kinds = {edit["change"] for edit in edits if edit["after_task"] == run.checkpoint.task}
    return bool(kinds - {"rename"}) and run.checkpoint.evaluation is None


def _calibrate_again(model: Classifier, trainer: Trainer) -> bool:
    """Fit the model's calibration from the sites' pictures alone, and return whether they were enough."""
    if trainer.settings.data.calibration == 0:
        return False
    sites, fresh = trainer.sites, Payload()
    calibrate(model, sites, fresh, sites.roster.nodes, held_tasks=range(len(sites.task.history)))
    if not fresh.values.get(CALIBRATION):
        warn("The sites have too few pictures to fit the calibration again, so it stays as it was.")
        return False
    trainer.strategy.state.values.update(fresh.values)
    trainer.strategy.state.bundles.update(fresh.bundles)
    calibrated(model, fresh)
    return True


def _store(trainer: Trainer, model: Classifier | None, task: Task, outcome: Outcome) -> None:
    """Keep the figures of a mended model, and the model itself if it has a new calibration."""
    run, state = trainer.run, trainer.strategy.state
    checkpoint, last = run.checkpoint, task.index
    accuracies = accuracies_of(outcome.tally, emptied_tasks(task, run.retired))
    checkpoint.accuracy[last], checkpoint.overall_accuracy[last] = accuracies.by_task, accuracies.overall
    checkpoint.top_k_accuracy[last], checkpoint.task_id_accuracy[last] = accuracies.top_k, accuracies.given_task
    checkpoint.tested[last:] = [[*outcome.checksums]] if checkpoint.tested[last:] else []
    checkpoint.evaluation, checkpoint.values = outcome.evaluation, state.values
    checkpoint.evaluated_on = checkpoint.evaluated_on or "test"
    checkpoint.history.append(Change(kind="evaluate", accuracy=accuracies.overall))
    models = run.model_files(last, serialise(model, task.names, trainer.settings)) if model else {}
    store(run, models, state, in_passing=True)
    say(f"The run now has the figures of its mended model{', and a new calibration' if model else ''}.")
