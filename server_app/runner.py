"""The one loop: tasks, rounds, checkpoints and evaluation."""

import uuid
from typing import Any

import torch
from flwr.serverapp import Grid

from can_flower import seeds
from can_flower.compute import Compute
from can_flower.console import say, track, warn
from can_flower.data.tasks import Task
from can_flower.errors import FederationError, InputError
from can_flower.imports import users_line
from can_flower.messages import Bundle, Payload
from can_flower.models.classifier import Classifier
from can_flower.predictor import serialise
from can_flower.protocol.envelope import Envelope
from server_app.evaluator import Evaluator, scores_of
from server_app.methods import find_method
from server_app.planning import plan_stage
from server_app.runs.directory import RunDirectory
from server_app.runs.journal import Journal
from server_app.runs.report import write_report
from server_app.runs.results import percent, write_results
from strategies.continual import ContinualStrategy
from strategies.federation.delivery import Delivery
from strategies.federation.roster import Roster
from strategies.sites import Sites


class Runner:
    """Takes a run from its last checkpoint to the end of its last stage.

    All that can fail without the sites fails when it is built, before any runtime starts.
    """

    sites: Sites
    journal: Journal

    def __init__(self, run: RunDirectory, started: float) -> None:
        self.run, self.settings, self.started = run, run.manifest.settings, started
        self.progress = run.checkpoint.model_copy(deep=True)
        self.compute = Compute.choose(self.settings.training)
        self.evaluator = Evaluator(run, self.compute)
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
        manifest, holdout = self.run.manifest, self.evaluator.holdout(simulated=False)
        names: dict[str, Any] = {"run": manifest.run, "session": uuid.uuid4().hex, "directory": str(self.run.path)}
        names["aliases"] = manifest.aliases
        envelope = Envelope(settings=self.settings, learner=self.method.learner_address, holdout=holdout, **names)
        delivery = Delivery(grid, envelope, lambda: self.run.checkpoint.site_states)
        self.sites = self.strategy.sites = Sites(Roster(delivery, self.progress.holders), self.model)
        self.journal = Journal(self.run, delivery.traffic, self.started)
        try:
            self._connect()
            if not manifest.stages[-1].tasks:
                plan_stage(manifest, self.sites.roster.descriptions, self.evaluator.classes, self.strategy.plan)
                self.run.save_manifest()
            write_results(self.run, "running")
            tasks, domains = manifest.tasks, manifest.domains
            for index in range(self.progress.task, len(tasks)):
                self._learn(Task(tasks[: index + 1], domains[: index + 1]), f"Task {index + 1}/{len(tasks)}")
            if not self.sites.roster.simulated:
                self.sites.close()
        except Exception as error:
            if isinstance(error, InputError | FederationError) or not (place := users_line(error)):
                raise
            raise FederationError(f"{error!r} at {place}") from error
        finally:
            self.journal.close()
            self.run.flush()

    def _connect(self) -> None:
        self.strategy.summary()
        say(f"The server works on {self.compute}, and waits for the sites ({self.settings.federation.sites}).")
        roster = self.sites.roster
        roster.connect()
        if roster.simulated:
            site = next(iter(roster.descriptions.values()))
            say(f"Each simulated site works on {site.device}.")
            if self.compute.device.type == "cuda" and not site.gpu:
                share = max(0.01, int(100 / self.settings.federation.sites) / 100)
                flag = f"--federation-config 'client-resources-num-cpus=1 client-resources-num-gpus={share}'"
                warn(f"The server sees a GPU, but the sites do not. To share it, add to `flwr run`: {flag}")
        elif self.settings.data.source != "folders":
            raise InputError(f"Deployed sites read folders, but data.source is {self.settings.data.source!r}.")
        if not self.evaluator.source(self.sites):
            warn("There are no test images. To measure accuracy on a share of the others, set data.holdout=0.1.")

    def _learn(self, task: Task, title: str) -> None:
        self.strategy.task = task
        self.sites.begin(task)
        self.journal.charge("describe")
        if self.progress.round is None:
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

    def _round(self, task: Task, number: int) -> None:
        transport = self.settings.federation.transport
        sent = self.weights if transport == "float32" else self.model.pack(transport)
        weights, figures = self.strategy.run_round(number, sent)
        self.model.load(weights.tensors())
        self.progress.round = number
        where = {"task": task.index + 1, "round": number, "sites": self.strategy.accepted}
        self.journal.log_round(where | figures | {"seconds": self.journal.charge("rounds")})
        self.journal.plot(f"loss/task-{task.index + 1}", figures["loss"], number)
        self._checkpoint(weights)

    def _finish(self, task: Task, title: str) -> None:
        tallies, published = [], b""
        for predictor in self.strategy.predictors():
            self.journal.charge("after_task")
            tallies.append(self.evaluator.tally(predictor, task, self.sites))
            published = published or serialise(predictor, task.names, self.settings)
            self.journal.charge("evaluation")
        row, overall, top_k, with_task_id = scores_of(torch.stack(tallies).sum(0))
        self.progress.top_k_accuracy[task.index], self.progress.task_id_accuracy[task.index] = top_k, with_task_id
        self.progress.accuracy.append(row)
        self.progress.overall_accuracy.append(overall)
        self.progress.evaluated_on = self.evaluator.source(self.sites)
        self.progress.task, self.progress.round = task.index + 1, None
        self.journal.plot("accuracy", overall, task.index + 1)
        self.run.publish(task.index, published)
        self._checkpoint(self.model.pack())
        self.run.flush()
        write_results(self.run, "running")
        if self.settings.report.html:
            write_report(self.run)
        self.journal.charge("report")
        figures = f"accuracy {percent(row[-1])} on this task, {percent(overall)} on all {len(task.names)} classes"
        say(f"{title}: {figures} ({sum(self.journal.seconds.values()):.0f} s)")

    def _checkpoint(self, weights: Bundle) -> None:
        self.weights, journal, roster, manifest = weights, self.journal, self.sites.roster, self.run.manifest
        coming = list(enumerate(Task(manifest.tasks, manifest.domains).cells))[self.progress.task :]
        holders = {} if roster.simulated else {task: roster.holders_of(task, cells) for task, cells in coming}
        sites = {"site_states": roster.delivery.states, "holders": holders}
        tallies = {"seconds": journal.seconds, "traffic": journal.traffic, "log_bytes": journal.log_bytes}
        self.run.commit(self.progress.model_copy(update=tallies | sites), weights, self.strategy.state)
        journal.charge("checkpoints")
