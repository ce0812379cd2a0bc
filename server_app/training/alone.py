"""``report.alone``: what a simulated site would have learnt with no other site."""

import time

from flwr.serverapp import Grid

from can_flower.config import Settings, is_own_backbone
from can_flower.console import warn
from can_flower.data.tasks import Task
from can_flower.errors import FederationError, InputError
from can_flower.models.predictor import Predictor, serialise
from server_app.runs.directory import RunDirectory
from server_app.runs.state import Stage
from server_app.runs.transactions import MANIFEST
from server_app.training.trainer import Trainer


class AloneTrainer(Trainer):
    """Learns a stage of the whole federation's run, as far as one site has images of it."""

    def __init__(self, run: RunDirectory, site: str, whole: Stage) -> None:
        super().__init__(run, time.monotonic())
        self.site, self.whole, self.title = site, whole, f"{site} alone, task"

    def _prepare(self) -> None:
        roster, stage = self.sites.roster, self.run.manifest.stages[-1]
        roster.connect(self.folders)
        roster.nodes = {name: node for name, node in roster.nodes.items() if name == self.site}
        roster.descriptions = {}
        if stage.tasks or not roster.nodes:
            self.sites.describe()
            return
        for index, names in enumerate(self.whole.tasks):
            domains = self.whole.domains[index : index + 1]
            roster.task = task = Task([names], domains)
            self.sites.describe()
            held = [
                name for name, count in zip(names, roster.descriptions[self.site].images_of(task), strict=True) if count
            ]
            if held:  # A share of one source depends on all of the task's classes, so there they stay.
                stage.tasks.append(held if self.folders else names)
                stage.domains += domains
        if stage.tasks:
            self.run.save_manifest()

    def _finish(self, task: Task, title: str) -> None:
        self._publish(task, serialise(next(iter(self.strategy.predictors())), task.names, self.settings))


def train_alone(whole: RunDirectory, site: str, grid: Grid) -> Predictor | None:
    """The site's model after every stage. Its run lies in the cache, where a resume finds it."""
    path, stages, name = whole.cache / "alone" / site, whole.manifest.stages, whole.manifest.settings.model.name
    try:
        run = (
            RunDirectory.open(path)
            if (path / MANIFEST).exists()
            else RunDirectory.create(path, _for_one(stages[0], name))
        )
        run.manifest.aliases = whole.manifest.aliases
        run.manifest.stages = [stage for stage in run.manifest.stages if stage.tasks]
        begun = [stage.name for stage in run.manifest.stages]
        for number, stage in enumerate(stages):
            if (own_name := f"{number:032x}") > max(begun, default=""):
                run.manifest.stages.append(Stage(settings=_for_one(stage, name), name=own_name))
            elif own_name != begun[-1]:
                continue
            AloneTrainer(run, site, stage).drive(grid)
            run.manifest.stages = [stage for stage in run.manifest.stages if stage.tasks]
        return Predictor.load(path, backbone=name if is_own_backbone(name) else None) if run.checkpoint.task else None
    except (InputError, FederationError) as error:
        warn(f"There is no figure for {site} alone: {error}")
        return None


def _for_one(stage: Stage, backbone: str) -> Settings:
    """A site keeps nothing from itself, so there is no minimum count. Only the backbone that was named last may run."""
    settings = stage.settings
    changed = {
        "method": settings.method | {"minimum_count": 1},
        "model": settings.model.model_copy(update={"name": backbone}),
        "report": settings.report.model_copy(update={"tensorboard": False}),
    }
    return settings.model_copy(update=changed)
