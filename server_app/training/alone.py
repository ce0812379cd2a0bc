"""``report.alone``: what a simulated site would have learnt with no other site."""

import time

from flwr.serverapp import Grid

from can_flower.config import Settings, is_own_backbone
from can_flower.console import warn
from can_flower.data.split import DataSplit
from can_flower.data.tasks import Task
from can_flower.errors import FederationError, InputError
from can_flower.models.predictor import Predictor, serialise
from server_app.runs.directory import RunDirectory
from server_app.runs.state import MANIFEST, Stage
from server_app.training.trainer import Trainer


def train_alone(whole: RunDirectory, site: str, grid: Grid) -> Predictor | None:
    """Return the site's own model after every stage of the ``whole`` run, if it has images of any.

    The site's run lies in the cache, where a resume finds it. Its stages are named by their numbers in the whole run.
    """
    path, backbone = whole.cache / "alone" / site, whole.manifest.settings.model.name
    try:
        if (path / MANIFEST).exists():
            run = RunDirectory.open(path)
        else:
            run = RunDirectory.create(path, _settings_alone(whole.manifest.stages[0], backbone))
        run.manifest.aliases = whole.manifest.aliases
        for number, stage in enumerate(whole.manifest.stages):
            name, last = f"{number:032x}", run.manifest.stages[-1]
            if name > last.name:
                _train_stage(run, _settings_alone(stage, backbone), name, stage, site, grid)
            elif name == last.name and run.in_progress:
                _train_stage(run, last.settings, name, stage, site, grid)
        if not run.checkpoint.task:
            return None
        return Predictor.load(path, backbone=backbone if is_own_backbone(backbone) else None)
    except (InputError, FederationError) as error:
        warn(f"There is no figure for {site} alone: {error}")
        return None


def _train_stage(run: RunDirectory, settings: Settings, name: str, whole: Stage, site: str, grid: Grid) -> None:
    trainer = Trainer(run, settings, name, time.monotonic())
    with trainer.connected(grid, DataSplit()) as roster:
        roster.keep_only(site)
        if run.in_progress:
            trainer.sites.describe()
        elif roster.nodes and (stage := _plan_stage(settings, trainer, whole, site)):
            run.begin(stage, undoable=False)
        for task, title in trainer.remaining_tasks(f"{site} alone, task"):
            trainer.learn(task, title)
            predictor = next(iter(trainer.predictors(task)))
            trainer.publish(task, serialise(predictor, task.names, trainer.settings))


def _plan_stage(settings: Settings, trainer: Trainer, whole: Stage, site: str) -> Stage | None:
    """Return the tasks of the whole federation's stage that the site has images of, if there are any."""
    roster = trainer.sites.roster
    tasks, domains = [], []
    for index, names in enumerate(whole.tasks):
        roster.task = Task([names], whole.domains[index : index + 1])
        trainer.sites.describe()
        counts = roster.descriptions[site].images_of(roster.task)
        if held := [name for name, count in zip(names, counts, strict=True) if count]:
            tasks.append(held if roster.kind.own_images else names)  # A partition depends on all of a task's classes.
            domains += whole.domains[index : index + 1]
    if not tasks:
        return None
    return Stage(settings=settings, name=trainer.stage_name, tasks=tasks, domains=domains, in_ledgers=True)


def _settings_alone(stage: Stage, backbone: str) -> Settings:
    """Return the stage's settings with no minimum count, and the backbone that the user has named last."""
    settings = stage.settings
    changed = {
        "method": settings.method | {"minimum_count": 1},
        "model": settings.model.model_copy(update={"name": backbone}),
        "report": settings.report.model_copy(update={"tensorboard": False}),
    }
    return settings.model_copy(update=changed)
