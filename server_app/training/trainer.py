"""The one loop: tasks, rounds and checkpoints."""

import uuid
from typing import Any

import torch
from flwr.serverapp import Grid

from can_flower.console import track
from can_flower.data.sources import site_folders
from can_flower.data.tasks import Task
from can_flower.errors import FederationError, InputError
from can_flower.imports import users_line
from can_flower.messages import Bundle, Payload
from can_flower.messages.envelope import Envelope
from can_flower.models.classifier import Classifier
from can_flower.training import seeds
from can_flower.training.compute import Compute
from server_app.methods import find_method
from server_app.runs import migrations
from server_app.runs.directory import RunDirectory
from server_app.runs.journal import Journal
from server_app.training import divergence
from strategies.continual import ContinualStrategy
from strategies.federation.delivery import Delivery
from strategies.federation.roster import Roster
from strategies.federation.round import QuorumError
from strategies.federation.sites import Sites
from strategies.heads import absences


class Trainer:
    """Takes a run from its last checkpoint to the end of its last stage.

    All that can fail without the sites fails when it is built, before any runtime starts.
    """

    sites: Sites
    journal: Journal
    title = "Task"

    def __init__(self, run: RunDirectory, started: float) -> None:
        self.run, self.settings, self.started = run, run.manifest.settings, started
        self.folders = list(site_folders(self.settings.data)) if self.settings.data.site_folders else []
        if self.folders:
            federation = self.settings.federation.model_copy(update={"sites": len(self.folders)})
            self.settings = self.settings.model_copy(update={"federation": federation})
        self.progress = run.checkpoint.model_copy(deep=True)
        self.compute = Compute.choose(self.settings.training)
        self.method = find_method(self.settings.method["name"])
        torch.manual_seed(seeds.derive_seed(self.settings.seed, "backbone"))
        self.model = self.compute.place((Classifier if self.progress.model else Classifier.initial)(self.settings))
        self.strategy: ContinualStrategy = self.method.strategy_class(self.settings, self.model, self.compute)
        if self.progress.model:
            self.model.load(run.bundle(self.progress.model).tensors())
            bundles = {name: run.bundle(digest) for name, digest in self.progress.bundles.items()}
            self.strategy.state = Payload(self.progress.values, bundles)
        self.weights = self.model.pack()

    def drive(self, grid: Grid) -> None:
        self.compute.activate()
        manifest, delivery = (
            self.run.manifest,
            Delivery(grid, self._envelope(), lambda: self.run.checkpoint.site_states),
        )
        self.sites = self.strategy.sites = Sites(
            Roster(delivery, self.progress.holders), self.model, self.strategy.state
        )
        tensorboard = self.settings.report.tensorboard
        self.journal = Journal(
            self.run.path, self.run.checkpoint, delivery.traffic, self.started, tensorboard=tensorboard
        )
        try:
            self._prepare()
            tasks, domains = manifest.tasks, manifest.domains
            for index in range(self.progress.task, len(tasks)):
                self._learn(Task(tasks[: index + 1], domains[: index + 1]), f"{self.title} {index + 1}/{len(tasks)}")
            if not self.sites.roster.simulated:
                self.sites.close()
        except Exception as error:
            if isinstance(error, InputError | FederationError) or not (place := users_line(error)):
                raise
            raise FederationError(f"{error!r} at {place}") from error
        finally:
            self.journal.close()
            self.run.flush()

    def _envelope(self) -> Envelope:
        manifest = self.run.manifest
        names: dict[str, Any] = {"run": manifest.run, "session": uuid.uuid4().hex, "directory": str(self.run.path)}
        names["stage"] = manifest.stages[-1].name
        names |= {"earlier_stages": migrations.recorded_stages(manifest.stages[:-1]), "aliases": manifest.aliases}
        if not self.settings.privacy.epsilon:  # A noisy answer that was lost has cost its images all the same.
            names["uncounted"] = absences.uncounted(self.progress.values)
        return Envelope(settings=self.settings, learner=self.method.learner_address, **names)

    def _prepare(self) -> None:
        """Connect to the sites, and see that the last stage has its tasks."""
        raise NotImplementedError

    def _begin(self, task: Task) -> None:
        """The sites have said what they hold of a task that has not begun yet."""

    def _finish(self, task: Task, title: str) -> None:
        """Take the strategy's predictors, and call ``_publish``."""
        raise NotImplementedError

    def _learn(self, task: Task, title: str) -> None:
        self.strategy.task = task
        self.sites.begin(task)
        self.journal.charge("describe")
        if self.progress.round is None:
            self._begin(task)
            torch.manual_seed(seeds.derive_seed(self.settings.seed, task.index, "head"))
            self.model.head.grow(len(task.names))
            self.strategy.before_task()
            self.progress.round = 0
            self.journal.charge("before_task")
            self._checkpoint(self.model.pack())
        for number in track(range(self.progress.round + 1, self.strategy.rounds + 1), title):
            self._round(task, number)
        self.run.flush()  # Several exchanges may follow, and the sites must keep this checkpoint's state through all.
        torch.manual_seed(seeds.derive_seed(self.settings.seed, task.index, "after"))
        self.strategy.after_task()
        self._finish(task, title)
        self.compute.empty_cache()

    def _round(self, task: Task, number: int) -> None:
        transport = self.settings.federation.transport
        sent = self.weights if transport == "float32" else self.model.pack(transport)
        try:
            weights, figures = self.strategy.run_round(number, sent)
        except QuorumError as error:
            raise divergence.explained(error, self.settings) from None
        tensors = weights.tensors()
        divergence.require_converging(tensors, figures["loss"], self.settings, f"task {task.index + 1}, round {number}")
        self.model.load(tensors)
        self.progress.round = number
        where = {"task": task.index + 1, "round": number, "sites": self.strategy.accepted}
        self.journal.log_round(where | figures | {"seconds": self.journal.charge("rounds")})
        self.journal.plot(f"loss/task-{task.index + 1}", figures["loss"], number)
        self._checkpoint(weights)

    def _publish(self, task: Task, model: bytes) -> None:
        self.progress.task, self.progress.round = task.index + 1, None
        self.run.publish(task.index, model)
        self._checkpoint(self.model.pack())
        self.run.flush()

    def _checkpoint(self, weights: Bundle) -> None:
        self.weights, journal, roster, manifest = weights, self.journal, self.sites.roster, self.run.manifest
        coming = list(enumerate(Task(manifest.tasks, manifest.domains).cells))[self.progress.task :]
        holders = {} if roster.simulated else {task: roster.holders_of(task, cells) for task, cells in coming}
        sites = {"site_states": roster.delivery.states, "holders": holders}
        tallies = {"seconds": journal.seconds, "traffic": journal.traffic, "log_bytes": journal.log_bytes}
        self.run.commit(self.progress.model_copy(update=tallies | sites), weights, self.strategy.state)
        journal.charge("checkpoints")
