"""A user's run: it is planned with the sites, and after each task calibrated, evaluated and reported."""

import uuid

import torch

from can_flower.console import say, warn
from can_flower.data.split import DataSplit
from can_flower.data.tasks import Task
from can_flower.errors import InputError
from can_flower.messages import CALIBRATION
from can_flower.messages.envelope import Envelope
from can_flower.models.classifier import Classifier
from can_flower.models.predictor import serialise
from server_app.reports.report import write_report
from server_app.runs.directory import RunDirectory
from server_app.runs.results import percent, write_results
from server_app.runs.state import Stage
from server_app.training import planning
from server_app.training.alone import train_alone
from server_app.training.bad_sites import check_bad_sites, check_swapped_classes
from server_app.training.evaluator import SHARED, Evaluator, Outcome, accuracy_of, scores_of
from server_app.training.memory import most_images, require_memory
from server_app.training.trainer import Trainer
from strategies.heads.calibrating import calibrate, calibrated


class Runner(Trainer):
    def __init__(self, run: RunDirectory, started: float) -> None:
        super().__init__(run, started)
        require_memory(self.settings, self.model)
        if not (stage := run.manifest.stages[-1]).tasks:
            stage.name = uuid.uuid4().hex
        self.evaluator = Evaluator(run, self.compute)
        self.alone: dict[str, float | None] = {}

    def _envelope(self) -> Envelope:
        split = DataSplit(scoring=self.evaluator.holdout(simulated=False))
        return super()._envelope().model_copy(update={"split": split})

    def _prepare(self) -> None:
        self._connect()
        manifest, roster = self.run.manifest, self.sites.roster
        stage = manifest.stages[-1]
        if stage.tasks:
            planning.require_same_images(manifest, roster, self.progress)
        else:
            self._plan(stage)
        scoring = self.evaluator.holdout(simulated=roster.simulated)
        if self.strategy.SETS_ASIDE:
            split = DataSplit(scoring=scoring, head_calibration=stage.calibration)
        else:
            split = DataSplit(scoring=scoring, calibration=stage.calibration)
        roster.delivery.envelope.split = split
        self.strategy.set_aside = split.head_calibration
        write_results(self.run, "running")
        if self.settings.report.alone:
            self._train_alone()

    def _plan(self, stage: Stage) -> None:
        manifest, roster = self.run.manifest, self.sites.roster
        planning.plan_stage(manifest, roster, self.evaluator.classes, self.strategy.plan)
        cells = Task(stage.tasks, stage.domains).cells
        images = most_images(roster.descriptions.values(), cells) if roster.simulated else 0
        try:
            check_swapped_classes(self.settings, manifest.tasks)
            require_memory(self.settings, self.model, images=images, tasks=len(manifest.tasks))
        except InputError:
            stage.tasks = []  # Nothing has begun, so the refusal leaves nothing behind.
            raise
        stage.held_back = self.evaluator.holdout(simulated=roster.simulated)
        if not stage.held_back:
            stage.calibration = planning.calibration_share(stage, roster, self.strategy.SETS_ASIDE)
            stage.held_back = 0 if self.strategy.SETS_ASIDE else stage.calibration
        self.run.save_manifest()

    def _connect(self) -> None:
        self.strategy.summary()
        say(f"The server works on {self.compute}, and waits for the sites ({self.settings.federation.sites}).")
        roster, private = self.sites.roster, self.settings.privacy.epsilon
        if private:
            say("The run is private: sites add noise to their sums, which takes the place of method.minimum_count.")
        roster.connect(self.folders)
        if roster.simulated:
            site = next(iter(roster.descriptions.values()))
            say(f"Each simulated site works on {site.device}.")
            if self.compute.device.type == "cuda" and not site.gpu:
                share = max(0.01, int(100 / self.settings.federation.sites) / 100)
                flag = f"--federation-config 'client-resources-num-cpus=1 client-resources-num-gpus={share}'"
                warn(f"The server sees a GPU, but the sites do not. To share it, add to `flwr run`: {flag}")
            if self.folders:
                say("The sites are the folders in data.path, so federation.sites and dirichlet do not apply.")
                self.sites.describe()
                for name, description in roster.descriptions.items():
                    roster.announce(name, description, "joined")
        elif self.settings.data.source != "folders":
            raise InputError(f"Deployed sites read folders, but data.source is {self.settings.data.source!r}.")
        elif self.folders or self.settings.report.alone:
            raise InputError("data.site_folders and report.alone are for simulation, and these sites are deployed.")
        elif self.settings.federation.slow_sites:
            raise InputError("federation.slow_sites is for simulation, and these sites are deployed.")
        check_bad_sites(self.settings, roster)
        if not self.evaluator.source(self.sites):
            if self.settings.report.alone:
                raise InputError("report.alone needs test images, and there are none.")
            remedy = "To measure accuracy on a share of the others, set data.holdout=0.1."
            warn(f"There are no test images. {'A private run scores on no others.' if private else remedy}")

    def _train_alone(self) -> None:
        manifest, roster, tests = self.run.manifest, self.sites.roster, self.evaluator.tests
        self.journal.charge("describe")
        for site in [site for site in roster.nodes if site in tests or SHARED in tests]:
            predictor = train_alone(self.run, site, roster.delivery.grid)
            task = Task(manifest.tasks, manifest.domains)
            self.alone[site] = self.evaluator.accuracy_alone(predictor, task, site) if predictor else None
            say(f"{site} alone: accuracy {percent(self.alone[site])}")
        self.journal.charge("alone")

    def _begin(self, task: Task) -> None:
        if self.strategy.options.head == "gaussian" and not self.settings.privacy.epsilon:
            counts = planning.left_out(self.sites, self.strategy.options.minimum_count)
            self.progress.left_out = {key: self.progress.left_out.get(key, 0) + each for key, each in counts.items()}

    def _finish(self, task: Task, title: str) -> None:
        outcomes, published = [], b""
        for predictor in self.strategy.predictors():
            self.journal.charge("after_task")
            if not published:
                published = serialise(self._calibrated(predictor), task.names, self.settings)
            outcomes.append(self.evaluator.outcome(predictor, task, self.sites))
            self.journal.charge("evaluation")
        self._record(task, outcomes)
        row, overall = self.progress.accuracy[-1], self.progress.overall_accuracy[-1]
        self.journal.plot("accuracy", overall, task.index + 1)
        self._publish(task, published)
        write_results(self.run, "running")
        if self.settings.report.html:
            write_report(self.run)
        self.journal.charge("report")
        classes = len(task.names) - len(self.run.retired)
        figures = f"accuracy {percent(row[-1])} on this task, {percent(overall)} on all {classes} classes"
        say(f"{title}: {figures} ({sum(self.journal.seconds.values()):.0f} s)")

    def _calibrated(self, predictor: Classifier) -> Classifier:
        state, roster = self.strategy.state, self.sites.roster
        if self.run.manifest.stages[-1].held_back and self.settings.data.calibration != 0:
            tasks = planning.tasks_holding_back(self.run.manifest, self.sites.task.index)
            calibrate(predictor, self.sites, state, roster.nodes, held_tasks=tasks)
        elif not self.strategy.SETS_ASIDE:  # Training has changed the model that they were for.
            state.values.pop(CALIBRATION, None)
            state.bundles.pop(CALIBRATION, None)
        return calibrated(predictor, state)

    def _record(self, task: Task, outcomes: list[Outcome]) -> None:
        """With a predictor for each site, accuracies are their mean, and the figures by class are the first one's."""
        progress, first = self.progress, outcomes[0]
        retired = set(self.run.retired)
        emptied = [index for index, names in enumerate(task.history) if retired.issuperset(names)]
        row, overall, top_k, with_task_id = scores_of(torch.stack([each.tally for each in outcomes]).sum(0), emptied)
        if evaluation := first.evaluation:
            evaluation["classes"] = {name: each for name, each in evaluation["classes"].items() if name not in retired}
        progress.top_k_accuracy[task.index], progress.task_id_accuracy[task.index] = top_k, with_task_id
        progress.accuracy.append(row)
        progress.overall_accuracy.append(overall)
        progress.tested += [*[[]] * (task.index - len(progress.tested)), [*first.checksums]]
        progress.evaluated_on, progress.evaluation = self.evaluator.source(self.sites), first.evaluation
        last = task.index + 1 == len(self.run.manifest.tasks)
        progress.sites = {}
        for site in sorted(self.sites.roster.descriptions):
            own = [each.by_site[site] for each in outcomes if site in each.by_site]
            accuracy = accuracy_of(torch.stack(own).sum(0)) if own else overall if site in self.alone else None
            progress.sites[site] = {"accuracy": accuracy, "alone": self.alone.get(site) if last else None}
