"""A stage of a user's run: it is planned with the sites, and each task is trained, calibrated, scored and reported."""

import time
import uuid
from collections.abc import Callable
from functools import cached_property

import torch
from flwr.serverapp import Grid

from can_flower.config import Settings
from can_flower.config.conflicts import MIN_SITES
from can_flower.console import say, some_of, warn
from can_flower.data.split import DataSplit
from can_flower.data.tasks import Task
from can_flower.errors import InputError, suggestion
from can_flower.head.exchanges import NoisyMoments
from can_flower.messages import CALIBRATION, Payload
from can_flower.models.classifier import Classifier
from can_flower.models.predictor import serialise
from can_flower.storage.instructions import INSTRUCTIONS, Instructions
from can_flower.storage.ledger import settle
from server_app.editing.edits import store
from server_app.reports.report import write_report
from server_app.runs import migrations
from server_app.runs.directory import RunDirectory
from server_app.runs.results import percent, write_results
from server_app.runs.state import Stage, place_of
from server_app.training import planning, reconciling
from server_app.training.alone import train_alone
from server_app.training.evaluator import (
    DEPLOYED_HOLDOUT,
    SHARED,
    Evaluator,
    Outcome,
    accuracies_of,
    accuracy_of,
    emptied_tasks,
)
from server_app.training.memory import require_memory
from server_app.training.trainer import Trainer
from strategies.federation.roster import Roster
from strategies.federation.site_kinds import Folders
from strategies.heads.base import TrainedHead
from strategies.heads.calibrating import calibrate, calibrated

TOO_SMALL = (
    "Divided among the simulated sites, most classes are too small for method.minimum_count={}. All the images are "
    "on this machine anyway, so this stage goes without it. Its model reveals more of each image."
)


class Runner:
    """Finishes the run's stage in progress, or else plans and trains a new one with these settings.

    A runtime reads ``settings``, ``compute`` and ``model`` to size its sites, and then gives ``drive`` a Grid.
    """

    def __init__(self, run: RunDirectory, settings: Settings, *, anew: bool = False) -> None:
        name = run.manifest.stages[-1].name if run.in_progress else uuid.uuid4().hex
        self.run, self.requested = run, settings
        self.trainer = trainer = Trainer(run, settings, name, time.monotonic(), anew=anew)
        self.settings, self.compute, self.model = trainer.settings, trainer.compute, trainer.model
        require_memory(self.settings, self.model)
        self.alone: dict[str, float | None] = {}
        self.has_worked = False
        self._held_out = self._first_scoring_fraction()

    @cached_property
    def evaluator(self) -> Evaluator:
        return Evaluator(self.run, self.requested, self.compute)

    def drive(self, grid: Grid) -> None:
        trainer = self.trainer
        self._introduce_server()
        with trainer.connected(grid, DataSplit(scoring=self._held_out)) as roster:
            self._meet_sites(roster)
            if self.run.in_progress:
                self._require_scores()
                planning.require_same_images(self.run, roster)
            elif work := planning.find_work(self.requested, trainer):
                self._require_scores()
                self.run.begin(planning.plan_stage(self.requested, trainer, self.evaluator, work))
            else:
                self._stand_still(roster)
                return
            self.has_worked, evaluator = True, self.evaluator
            if self.run.manifest.stages[-1].too_small:
                say(TOO_SMALL.format(self.settings.method["minimum_count"]))
                trainer.drop_minimum_count()
            roster.delivery.envelope.classes = self.run.manifest.classes_with(self.settings)
            evaluator.name_classes(self.run.manifest.naming(self.settings))
            split = self.run.manifest.stages[-1].split(evaluator.scoring_fraction(simulated=roster.simulated))
            roster.delivery.envelope.split = split
            write_results(self.run, "running")
            if self.settings.report.alone:
                self._train_each_site_alone(roster, grid)
            for task, title in trainer.remaining_tasks("Task"):
                self._learn(task, title)
            self.run.forget_erased()
            self._settle_instructions(roster)
            self._say_what_changed()

    def _first_scoring_fraction(self) -> float:
        """Return the fraction that deployed sites hold out from the first message on. Simulated ones read the settings.

        An ``extend`` that may find nothing to do goes by the last stage, and so opens no test image yet.
        """
        before, data = self.run.manifest.settings, self.requested.data
        if not self.run.finished or place_of(before) != place_of(self.requested) or before.data.holdout != data.holdout:
            return self.evaluator.scoring_fraction(simulated=False)
        if data.holdout is not None:
            return data.holdout
        return DEPLOYED_HOLDOUT if self.run.checkpoint.evaluated_on == "held-out" else 0

    def _stand_still(self, roster: Roster) -> None:
        """Change nothing, but for the record of who is absent, what waits, and which ledgers count."""
        trainer, checkpoint = self.trainer, self.run.checkpoint
        trainer.progress.absent = trainer.absent_sites()
        noted = {name: getattr(trainer.progress, name) for name in ("absent", "left_out", "ledgers", "history")}
        if any(getattr(checkpoint, name) != value for name, value in noted.items()):
            self.run.checkpoint = checkpoint.model_copy(update=noted, deep=True)
            store(self.run, {}, Payload(checkpoint.values, trainer.strategy.state.bundles), in_passing=True)
        self._settle_instructions(roster)
        reconciling.say_what_waits(trainer)
        if absent := trainer.progress.absent:
            warn(f"Not here: {some_of(absent)}.")
        say("There is nothing to do, so the model and the run's settings stay as they are.")

    def _settle_instructions(self, roster: Roster) -> None:
        """Do for simulated sites what deployed ones do when a run closes."""
        instructions, run = Instructions(self.run.path / INSTRUCTIONS), self.run.manifest.run
        if roster.simulated and instructions.folder.exists():
            settle(instructions, run, self.run.ledgers.all())
            if copies := instructions.copies(run):
                warn(f"{len(copies):,} erased pictures are still in the model, since their site took no part.")

    def _say_what_changed(self) -> None:
        if self.trainer.first_task:
            change = self.trainer.change
            say(f"Changed: {change.added:,} added, {change.corrected:,} corrected, {change.erased:,} erased.")
            if change.erased:
                say("The models of earlier tasks are deleted, and this extend cannot be undone.")
            reconciling.say_what_waits(self.trainer)

    def _introduce_server(self) -> None:
        self.trainer.strategy.summary()
        say(f"The server works on {self.compute}, and waits for the sites ({self.settings.federation.sites}).")
        data, is_new = self.settings.data, not self.run.manifest.tasks
        if is_new and (data.source, self.settings.model.name, data.domains) == ("folders", "resnet18", False):
            say("This trains a network from scratch. The preset `dinov2` is far quicker, and usually more accurate.")
        if why := self.trainer.why_unmasked:
            say(f"The server sees each site's own replies, unmasked, because {why}.")
        if NoisyMoments.needed_by(self.settings):
            say("The run is private: sites add noise to their sums, which takes the place of method.minimum_count.")

    def _meet_sites(self, roster: Roster) -> None:
        """Say who has come, and refuse settings that do not suit these sites."""
        if roster.simulated:
            self._introduce_simulated_sites(roster)
        roster.kind.check_settings(self.settings)
        _check_bad_sites(self.settings, roster)
        if self.run.finished_stages:
            reconciling.meet_ledgers(self.trainer)

    def _require_scores(self) -> None:
        """Say so if there are no images to score on."""
        if self.evaluator.source(self.trainer.sites):
            return
        if self.settings.report.alone:
            raise InputError("report.alone needs test images, and there are none.")
        if NoisyMoments.needed_by(self.settings):
            warn("There are no test images. A private run scores on no others.")
        else:
            warn("There are no test images. To measure accuracy on a share of the others, set data.holdout=0.1.")

    def _introduce_simulated_sites(self, roster: Roster) -> None:
        site = next(iter(roster.descriptions.values()))
        say(f"Each simulated site works on {site.device}.")
        if self.compute.device.type == "cuda" and not site.gpu:
            fraction = max(0.01, int(100 / self.settings.federation.sites) / 100)
            flag = f"--federation-config 'client-resources-num-cpus=1 client-resources-num-gpus={fraction}'"
            warn(f"The server sees a GPU, but the sites do not. To share it, add to `flwr run`: {flag}")
        if isinstance(roster.kind, Folders):
            say("The sites are the folders in data.path, so federation.sites and dirichlet do not apply.")
            self.trainer.sites.describe()
            for name, description in roster.descriptions.items():
                roster.announce(name, description, "joined")

    def _train_each_site_alone(self, roster: Roster, grid: Grid) -> None:
        task, tests = Task(self.run.manifest.tasks, self.run.manifest.domains), self.evaluator.tests
        self.trainer.journal.charge("describe")
        for site in [site for site in roster.nodes if site in tests or SHARED in tests]:
            predictor = train_alone(self.run, site, grid)
            self.alone[site] = self.evaluator.accuracy_alone(predictor, task, site) if predictor else None
            say(f"{site} alone: accuracy {percent(self.alone[site])}")
        self.trainer.journal.charge("alone")

    def _learn(self, task: Task, title: str) -> None:
        trainer, journal = self.trainer, self.trainer.journal
        stage = self.run.manifest.stages[-1]
        if stage.amends and trainer.is_at_start:
            trainer.amend(task)
        if stage.learns:
            trainer.learn(task, title, self._round_scorer(task))
        else:
            trainer.pass_over(task)
        model = self._calibrate_and_score(task)
        if trainer.first_task and task.index + 1 == len(self.run.manifest.tasks):
            self._count_waiting(stage)
        on_task, overall = trainer.progress.accuracy[-1][-1], trainer.progress.overall_accuracy[-1]
        journal.plot("accuracy", overall, task.index + 1)
        trainer.change.accuracy, trainer.change.waiting = overall, trainer.progress.left_out.get("left_out")
        trainer.publish(task, model)
        write_results(self.run, "running")
        if self.settings.report.html:
            write_report(self.run)
        journal.charge("report")
        classes = len(task.names) - len(self.run.retired)
        figures = f"accuracy {percent(on_task)} on this task, {percent(overall)} on all {classes} classes"
        say(f"{title}: {figures} ({sum(journal.seconds.values()):.0f} s)")
        self.compute.empty_cache()

    def _round_scorer(self, task: Task) -> Callable[[], float | None] | None:
        """Return what scores the global model in the last task's final rounds, if the settings ask for that."""
        sites = self.trainer.sites
        if not (self.settings.report.last_rounds and task.index + 1 == len(self.run.manifest.tasks)):
            return None
        if not (isinstance(self.trainer.head, TrainedHead) and self.evaluator.source(sites) == "test"):
            warn("No round is scored: report.last_rounds needs test images, and a global model with a trained head.")
            return None
        return lambda: accuracy_of(self.evaluator.outcome(self.model, task, sites).tally)

    def _count_waiting(self, stage: Stage) -> None:
        """Have the sites count what is left, as the next stage would find it."""
        if not self.trainer.head.minimum_count:
            return
        self.trainer.sites.roster.delivery.envelope.first_task = len(self.run.manifest.tasks)
        if found := reconciling.backlog(self.trainer, stage.offered, stage.corrections):
            reconciling.note_waiting(self.trainer, found)

    def _calibrate_and_score(self, task: Task) -> bytes:
        """Record the scores of the head's predictors, and return the model file of the first."""
        trainer = self.trainer
        outcomes, model = [], b""
        for predictor in trainer.predictors(task):
            trainer.journal.charge("after_task")
            if not model:
                model = serialise(self._calibrated(predictor), task.names, self.settings)
            outcomes.append(self.evaluator.outcome(predictor, task, trainer.sites))
            trainer.journal.charge("evaluation")
        self._record(task, outcomes)
        return model

    def _calibrated(self, predictor: Classifier) -> Classifier:
        """Return the predictor with a calibration from held-out images or from the head, if there is one."""
        sites, strategy = self.trainer.sites, self.trainer.strategy
        if self.run.manifest.stages[-1].held_back and self.settings.data.calibration != 0:
            tasks = planning.tasks_holding_out(self.run.manifest, sites.task.index)
            calibrate(predictor, sites, strategy.state, sites.roster.nodes, held_tasks=tasks)
        elif self.run.manifest.stages[-1].learns and not self.trainer.head.calibrates_itself:
            # Training has made an earlier calibration stale.
            strategy.state.values.pop(CALIBRATION, None)
            strategy.state.bundles.pop(CALIBRATION, None)
        return calibrated(predictor, strategy.state)

    def _record(self, task: Task, outcomes: list[Outcome]) -> None:
        """Enter the scores in the next checkpoint.

        With a predictor for each site, accuracies are their mean, and the figures by class are the first one's.
        """
        progress, first, retired = self.trainer.progress, outcomes[0], set(self.run.retired)
        accuracies = accuracies_of(torch.stack([each.tally for each in outcomes]).sum(0), emptied_tasks(task, retired))
        if evaluation := first.evaluation:
            evaluation["classes"] = {name: each for name, each in evaluation["classes"].items() if name not in retired}
        progress.accuracy.append(accuracies.by_task)
        progress.overall_accuracy.append(accuracies.overall)
        progress.top_k_accuracy[task.index] = accuracies.top_k
        progress.task_id_accuracy[task.index] = accuracies.given_task
        progress.tested = [*migrations.padded_test_checksums(progress), [*first.checksums]]
        progress.evaluated_on = self.evaluator.source(self.trainer.sites)
        progress.evaluation = evaluation
        is_last = task.index + 1 == len(self.run.manifest.tasks)
        progress.sites = {}
        for site in sorted(self.trainer.sites.roster.descriptions):
            alone = self.alone.get(site) if is_last else None
            accuracy = self._site_accuracy(site, outcomes, accuracies.overall)
            progress.sites[site] = {"accuracy": accuracy, "alone": alone}

    def _site_accuracy(self, site: str, outcomes: list[Outcome], overall: float | None) -> float | None:
        """Return the accuracy on the site's own test images, or on the shared ones if it was scored alone on those."""
        if tallies := [each.by_site[site] for each in outcomes if site in each.by_site]:
            return accuracy_of(torch.stack(tallies).sum(0))
        return overall if site in self.alone else None


def _check_bad_sites(settings: Settings, roster: Roster) -> None:
    if settings.federation.defence != "none" and len(roster.nodes) < MIN_SITES:
        warn(f"With fewer than {MIN_SITES} sites, federation.defence can limit their weight, but name none.")
    bad = settings.bad_sites
    if bad.kind == "none":
        return
    for name in bad.names:
        if name not in roster.nodes:
            known = suggestion(name, list(roster.nodes)) or f" The first is {min(roster.nodes)!r}."
            raise InputError(f"bad_sites.names: there is no site {name!r}.{known}")
    say(f"bad_sites makes {', '.join(bad.names)} misbehave: {bad.kind}.")
