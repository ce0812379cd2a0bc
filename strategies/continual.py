"""The base of every method's server half. On its own it is federated averaging."""

from collections.abc import Iterable
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from torch import Tensor

from can_flower.compute import Compute
from can_flower.config import Settings
from can_flower.console import say
from can_flower.data.tasks import Task
from can_flower.messages import MODEL, Bundle, Payload, from_arrays, to_arrays
from can_flower.models.classifier import Classifier
from strategies.averaging import average
from strategies.gaussian_head import HeadOptions, solve_head
from strategies.replies import Update, read_update, sift
from strategies.sites import Sites


class ContinualStrategy(Strategy):
    """Decides what the runner does. Whatever must outlive a crash belongs in ``state``."""

    class Options(HeadOptions):
        pass

    task: Task
    sites: Sites

    def __init__(self, settings: Settings, model: Classifier, compute: Compute) -> None:
        self.settings, self.model, self.compute = settings, model, compute
        self.options = self.Options.pick(settings.method)
        self.state = Payload()
        self.round = 0
        self.accepted: list[str] = []

    # The hooks, in the order in which they are called.

    def plan(self, tasks: list[list[str]]) -> list[list[str]]:
        """The tasks to learn, given those that the settings describe."""
        return tasks

    @property
    def rounds(self) -> int:
        return self.settings.training.rounds

    def before_task(self) -> None:
        """The head has grown, and no round has run yet."""

    def payload(self, site: str) -> Payload:
        """What a site gets with the model in each round. Each bundle travels only when it changes."""
        return Payload()

    def combine(self, updates: dict[str, Update]) -> dict[str, Tensor]:
        """The next global weights, from the checked replies in order of site name."""
        uniform = self.settings.federation.weighting == "uniform"
        shares = [1 if uniform else update.examples for update in updates.values()]
        models = [update.weights for update in updates.values()]
        if self.model.frozen:  # Even a mean of equal numbers is rounded.
            heads = [{name: model[name] for name in ("head.weight", "head.bias")} for model in models]
            return self.model.state_dict() | average(heads, shares)
        return average(models, shares)

    def after_task(self) -> None:
        """``model`` is the task's final global model."""

    def predictor(self) -> Classifier:
        """The model to evaluate and publish after a task. Training goes on from ``model``, whatever this is."""
        if self.options.head == "gaussian":
            return solve_head(self.model, self.options, self.settings, self.state, self.sites)
        return self.model

    def record(self, key: str, value: Any) -> None:
        """Set this task's entry in the list ``key`` of results.json."""
        entries = self.state.values.setdefault("records", {}).setdefault(key, [])
        entries[self.task.index :] = [*[None] * (self.task.index - len(entries)), value]

    # Flower's interface, which the runner calls.

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        model = Payload(dict(config), from_arrays(arrays))
        return [
            self.sites.message(site, "train", model | self.payload(site), round=server_round)
            for site in self.sites.names
        ]

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[ArrayRecord, MetricRecord]:
        like = self.model.state_dict()
        updates = sift(replies, lambda payload: read_update(payload, like), self.sites.quorum)
        self.round, self.accepted = server_round, list(updates)
        examples = sum(update.examples for update in updates.values())
        loss = sum(update.loss * update.examples for update in updates.values()) / examples
        arrays = to_arrays({MODEL: Bundle.of(self.combine(updates))})
        return arrays, MetricRecord({"loss": loss, "examples": examples})

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Nothing: evaluation belongs to the runner, so that no strategy sees its images."""
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        return None

    def summary(self) -> None:
        say(f"Method {self.settings.method['name']}, model {self.settings.model.name}, seed {self.settings.seed}.")
