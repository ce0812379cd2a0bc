"""The training loop: a stage's tasks, rounds and checkpoints."""

import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress

import torch
from flwr.serverapp import Grid

from can_flower.config import Settings
from can_flower.config.conflicts import resolved, why_unmasked
from can_flower.console import now, say, track, warn
from can_flower.data.split import DataSplit
from can_flower.data.tasks import Task
from can_flower.errors import FederationError, InputError
from can_flower.head.exchanges import NoisyMoments
from can_flower.imports import users_line
from can_flower.messages import DROPPED, MERGED, RETIRED, Bundle, Payload
from can_flower.messages.envelope import Envelope
from can_flower.methods.table import method_of
from can_flower.models.classifier import Classifier
from can_flower.training import seeds
from can_flower.training.compute import Compute
from server_app.runs import migrations
from server_app.runs.directory import RunDirectory
from server_app.runs.journal import Journal
from server_app.runs.state import Change, Checkpoint, Stage
from server_app.training import divergence
from strategies.continual import ContinualStrategy
from strategies.defence.suspects import SUSPECTS
from strategies.federation.attempt import DivergedError
from strategies.federation.delivery import Delivery
from strategies.federation.loop import Federation
from strategies.federation.roster import Roster
from strategies.federation.site_kinds import with_site_count
from strategies.heads import head_for
from strategies.heads.amending import amend
from strategies.heads.gaussian import GaussianHead
from strategies.heads.state import ContributionLog, GaussianState

QUIETLY_LEFT_OUT = 0.05
"""The fraction of a task's images that the Gaussian head may miss without a warning."""
OUTLIVES_A_BACKBONE = ("records", RETIRED, MERGED, DROPPED, SUSPECTS)


class Trainer:
    """Trains one stage of a run, from the run's last checkpoint. Its caller plans the stage and judges the models.

        with trainer.connected(grid, split):
            run.begin(stage)
            for task, title in trainer.remaining_tasks("Task"):
                trainer.learn(task, title)
                trainer.publish(task, model)

    All that can fail without the sites fails when it is built, before any runtime starts.
    """

    sites: Federation
    journal: Journal

    def __init__(
        self, run: RunDirectory, settings: Settings, stage_name: str, started: float, *, anew: bool = False
    ) -> None:
        self.run, self.stage_name, self.started = run, stage_name, started
        self._requested = requested = with_site_count(settings)
        self.why_unmasked = why_unmasked(requested)
        self.settings = settings = resolved(requested)
        self.progress = run.checkpoint.model_copy(deep=True)
        self.first_task = sum(len(stage.tasks) for stage in run.finished_stages)
        self.anew = anew or (run.in_progress and run.manifest.stages[-1].anew)
        if self.anew and self.is_at_start:
            _forget_backbone(self.progress)
        if not run.in_progress:
            self.progress.taught = {}
        self.expected: Collection[str] = ()
        """The sites that the federation has, if the runtime knows."""
        self.refused: set[str] = set()
        self.compute = Compute.choose(settings.training)
        self.method = method_of(settings)
        torch.manual_seed(seeds.derive_seed(settings.seed, "backbone"))
        self.model = self.compute.place(Classifier(settings) if self.progress.model else Classifier.initial(settings))
        self.strategy: ContinualStrategy = self.method.strategy_class(settings, self.model, self.compute)
        if self.progress.model:
            self.model.load(run.network(self.progress.model).tensors())
            self.strategy.state = Payload(self.progress.values, run.bundles())
        elif self.anew:
            self.strategy.state = Payload(self.progress.values)
        self.head = head_for(requested, self.strategy.state)
        self.weights = self.model.pack()

    @property
    def is_at_start(self) -> bool:
        """Whether no checkpoint has anything of this stage yet."""
        return self.progress.task == self.first_task and self.progress.round is None

    @property
    def stages_without_ledgers(self) -> list[Stage]:
        """The earlier releases' stages that this one builds on."""
        if self.anew or not self.first_task:
            return []
        return migrations.stages_without_ledgers(self.run.manifest, self.progress)

    @property
    def change(self) -> Change:
        """This stage's entry in the history of the next checkpoint."""
        history = self.progress.history
        if not any(each.stage == self.stage_name for each in history):
            kind = "backbone" if self.anew else "extend" if self.first_task else "run"
            about = [self.settings.model.name] if self.anew else []
            history.append(Change(kind=kind, stage=self.stage_name, about=about))
        return next(each for each in history if each.stage == self.stage_name)

    @contextmanager
    def connected(self, grid: Grid, split: DataSplit) -> Iterator[Roster]:
        """Wait for the sites. When the block ends, the last checkpoint is on disk."""
        self.compute.activate()
        delivery = Delivery(grid, self._envelope(split), lambda: self.run.checkpoint.site_states)
        delivery.ledgers, delivery.taught = self.progress.ledgers, self.progress.taught
        roster = Roster(delivery, self.progress.holders)
        delivery.kept_ledgers = lambda: [] if roster.simulated else self.run.kept_ledgers()
        self.strategy.connect(roster)
        self.sites = self.strategy.sites
        self.journal = Journal(self.run.path, self.run.checkpoint, self.settings, delivery.traffic, self.started)
        try:
            roster.connect()
            yield roster
            if not roster.simulated:
                self.sites.close()
        except Exception as error:
            if isinstance(error, InputError | FederationError) and not roster.simulated:
                with suppress(Exception):  # The cause matters more.
                    roster.abandon()
            if isinstance(error, InputError | FederationError) or not (place := users_line(error)):
                raise
            raise FederationError(f"{error!r} at {place}") from error
        finally:
            self.journal.close()
            self.run.flush()

    def drop_minimum_count(self) -> None:
        """Go on with ``method.minimum_count=1``. Call it before any task, once the sites are connected."""
        roster, state = self.sites.roster, self.strategy.state
        self.settings = roster.delivery.envelope.settings = _without_minimum(self.settings)
        self.strategy = self.method.strategy_class(self.settings, self.model, self.compute)
        self.strategy.state = state
        self.strategy.connect(roster)
        self.sites = self.strategy.sites
        self.head = head_for(_without_minimum(self._requested), state)

    def remaining_tasks(self, label: str) -> Iterator[tuple[Task, str]]:
        """Yield each unfinished task with its title, such as "Task 2/5" for the label "Task"."""
        tasks, domains = self.run.manifest.tasks, self.run.manifest.domains
        for number in range(self.progress.task + 1, len(tasks) + 1):
            yield Task(tasks[:number], domains[:number]), f"{label} {number}/{len(tasks)}"

    def amend(self, task: Task) -> None:
        """Change the Gaussian head by the sites' corrections and erasures. The task's first checkpoint has it."""
        corrections = [pair for pair in self.run.manifest.stages[-1].corrections if pair[1] in task.labels]
        leaving = [name for name, site in self.sites.roster.descriptions.items() if site.leaving]
        amended = amend(GaussianState(self.strategy.state), self.sites, task, corrections)
        self.change.corrected, self.change.erased = amended.corrected, amended.erased
        if amended.erased:
            self.progress.erased_in = task.index
            self.change.about = [name for name in leaving if name in self.sites.answered]
        if amended.taken_out:
            say(f"Taken out to hide the erased pictures: {amended.taken_out:,}. They come back with new ones.")

    def pass_over(self, task: Task) -> None:
        """Take a task that has no new images, and stands for an amendment, to where ``learn`` would have."""
        self.sites.roster.task = task
        if self.progress.round is None:
            torch.manual_seed(seeds.derive_seed(self.settings.seed, task.index, "head"))
            self.model.head.grow(len(task.names))
            self.progress.round = 0
            self._checkpoint(self.model.pack())

    def learn(self, task: Task, title: str, score: Callable[[], float | None] | None = None) -> None:
        """Take the task through its preparation, its rounds and the strategy's ``after_task``.

        ``score`` gives the accuracy of the global model, and is called after each of ``report.last_rounds``.
        """
        self.strategy.task = task
        self.sites.begin(task)
        self.journal.charge("describe")
        if self.progress.round is None:
            self._prepare(task)
        for number in track(range((self.progress.round or 0) + 1, self.strategy.rounds + 1), title):
            is_scored = number > self.strategy.rounds - self.settings.report.last_rounds
            self._round(task, number, score if is_scored else None)
        self.run.flush()  # Several exchanges may follow, and the sites must keep this checkpoint's state through all.
        torch.manual_seed(seeds.derive_seed(self.settings.seed, task.index, "after"))
        self.strategy.after_task()

    def predictors(self, task: Task) -> Iterable[Classifier]:
        """Return the models to score after a task, of which the first is the one to publish."""
        if isinstance(self.head, GaussianHead) and not self.run.manifest.stages[-1].learns:
            return [self.head.stored_model()]
        predictors = self.head.fit(self.model, task, self.sites, self.sites.roster.delivery.envelope.split)
        self._count_added(self.head.added)
        if self.head.minimum_count and not self.sites.knows_counts:
            tally = self.head.tally
            self._count_left_out(task, tally["offered"], max(0, tally["offered"] - tally["summed"] - tally["aside"]), 1)
        return predictors

    def publish(self, task: Task, model: bytes) -> None:
        """Store the task's model file, and a checkpoint in which the task is finished."""
        self.progress.task = task.index + 1
        self.progress.round = None
        self.progress.absent = self.absent_sites()
        self.change.time = now()
        self.run.publish(task.index, model)
        self._checkpoint(self.model.pack())
        self.run.flush()
        self.run.prune_ledgers()

    def absent_sites(self) -> list[str]:
        """Return the sites that are not here, and those that have images of this stage's tasks which did not count."""
        roster, cells = self.sites.roster, self.run.manifest.cells
        expected = set(self.expected)
        if not (expected or roster.simulated) and len({*roster.descriptions, *self.refused}) < roster.federation.sites:
            expected = {*self.progress.ledgers, *self.progress.absent}
        absent = (expected - roster.descriptions.keys()) | self.refused
        for index, taught in self.progress.taught.items() if roster.kind.own_images else ():
            absent |= set(roster.holders_of(index, cells[index])).difference(taught)
        return sorted(absent)

    def _envelope(self, split: DataSplit) -> Envelope:
        stages = self.run.manifest.since_last_backbone
        earlier = [] if self.anew else stages if self.run.finished else stages[:-1]
        # A noisy answer that was lost has cost its images all the same.
        unrecorded = [stage.name for stage in stages if not (stage.in_ledgers or NoisyMoments.needed_by(self.settings))]
        return Envelope(
            settings=self.settings,
            run=self.run.manifest.run,
            session=uuid.uuid4().hex,
            declarations=self.method.digest,
            directory=str(self.run.path),
            stage=self.stage_name,
            earlier_stages=migrations.recorded_stages(earlier),
            uncounted=ContributionLog(self.progress.values).uncounted(unrecorded),
            first_task=self.first_task,
            merged=self.progress.values.get(MERGED, []),
            classes=self.run.manifest.classes_with(self.settings),
            aliases=self.run.manifest.aliases,
            split=split,
        )

    def _prepare(self, task: Task) -> None:
        if self.head.minimum_count and self.sites.knows_counts:
            counts = [count for site in self.sites.images().values() for count in site if count]
            too_few = [count for count in counts if count < self.head.minimum_count]
            self._count_left_out(task, sum(counts), sum(too_few), min(too_few, default=1))
        torch.manual_seed(seeds.derive_seed(self.settings.seed, task.index, "head"))
        self.model.head.grow(len(task.names))
        self.strategy.before_task()
        self.progress.last_rounds = []
        self.progress.round = 0
        self.journal.charge("before_task")
        self._checkpoint(self.model.pack())

    def _count_added(self, images: int) -> None:
        self.change.added = (self.change.added or 0) + images

    def _count_left_out(self, task: Task, images: int, left_out: int, fewest: int) -> None:
        """Tally the task's images, and those that the Gaussian head does not get. Warn if those are many.

        A later stage counts those that wait when it ends.
        """
        if self.first_task:
            return
        if left_out > QUIETLY_LEFT_OUT * images:
            where = "the other sites have too few" if self.sites.masked else "their site has too few"
            where += " persons" * self.sites.roster.grouped
            allowed = "" if self.sites.roster.simulated else " Each site's policy must allow it."
            warn(
                f"Task {task.index + 1} leaves out {left_out:,} of {images:,} images ({left_out / images:.0%}), since "
                f"{where} of their class for method.minimum_count={self.head.minimum_count}. To use them all, "
                f"run with method.minimum_count={fewest}, which reveals more of each image.{allowed}"
            )
        for key, count in (("images", images), ("left_out", left_out)):
            self.progress.left_out[key] = self.progress.left_out.get(key, 0) + count

    def _round(self, task: Task, number: int, score: Callable[[], float | None] | None) -> None:
        transport = self.settings.federation.transport
        sent = self.weights if transport == "float32" else self.model.pack(transport)
        try:
            weights, figures = self.strategy.run_round(number, sent)
        except DivergedError as error:
            raise divergence.explained(error, self.settings) from None
        tensors = weights.tensors()
        divergence.require_converging(tensors, figures["loss"], self.settings, f"task {task.index + 1}, round {number}")
        self.model.load(tensors)
        self.progress.round = number
        if number == 1 and not isinstance(self.head, GaussianHead):
            self._count_added(figures["examples"])
        where = {"time": now(), "task": task.index + 1, "round": number, "sites": self.strategy.accepted}
        self.journal.log_round(where | figures | {"seconds": self.journal.charge("rounds")})
        self.journal.plot(f"loss/task-{task.index + 1}", figures["loss"], number)
        if score:
            self.progress.last_rounds.append(score())
            self.journal.charge("evaluation")
        self._checkpoint(weights)

    def _checkpoint(self, weights: Bundle) -> None:
        self.weights = weights
        current = {
            "site_states": self.sites.roster.delivery.states,
            "holders": self._deployed_holders(),
            "seconds": self.journal.seconds,
            "traffic": self.journal.traffic,
            "log_bytes": self.journal.log_bytes,
        }
        is_frozen = self.settings.model.frozen or not self.method.round
        self.run.commit(self.progress.model_copy(update=current), weights, self.strategy.state, is_frozen=is_frozen)
        self.journal.charge("checkpoints")

    def _deployed_holders(self) -> dict[int, list[str]]:
        """Return the deployed sites that have images of each unfinished task."""
        roster, cells = self.sites.roster, self.run.manifest.cells
        if roster.simulated:
            return {}
        return {index: roster.holders_of(index, cells[index]) for index in range(self.progress.task, len(cells))}


def _forget_backbone(progress: Checkpoint) -> None:
    """Take out of a checkpoint all that was learnt with its backbone. The classes and the figures stay."""
    progress.model, progress.ledgers = None, {}
    progress.values = {key: each for key, each in progress.values.items() if key in OUTLIVES_A_BACKBONE}


def _without_minimum(settings: Settings) -> Settings:
    return settings.model_copy(update={"method": settings.method | {"minimum_count": 1}})
