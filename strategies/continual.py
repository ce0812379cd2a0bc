"""The base of every method's server half. On its own it is federated averaging."""

from collections.abc import Iterable, Mapping
from random import Random
from typing import Any

from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from torch import Tensor, nn

from can_flower.compute import Compute
from can_flower.config import Settings
from can_flower.console import say
from can_flower.data.tasks import Task
from can_flower.messages import COMPANION, MODEL, Bundle, Payload, from_arrays, to_arrays
from can_flower.models.classifier import Classifier, take_over
from can_flower.seeds import derive_seed
from strategies.averaging import average
from strategies.parts.gaussian_head import HeadOptions, solve_head
from strategies.replies import Update, quorum_size, read_like, read_update, sift
from strategies.sites import Answer, Exchange, Sites


class ContinualStrategy(Strategy):
    """Decides what the runner does. Whatever must outlive a crash belongs in ``state``."""

    class Options(HeadOptions):
        pass

    FROZEN: tuple[str, ...] = ()
    """The options that ``extend`` cannot change, because stored state depends on them."""

    task: Task
    sites: Sites

    def __init__(self, settings: Settings, model: Classifier, compute: Compute) -> None:
        self.settings, self.model, self.compute = settings, model, compute
        self.options = self.Options.pick(settings.method)
        self.state = Payload()
        self.round = 0
        self.invited: list[str] = []
        self.accepted: list[str] = []

    # The hooks, in the order in which they are called.

    @classmethod
    def adapt_settings(cls, settings: Settings) -> Settings:
        """The settings that this method needs, when they are read. It raises ``UnsupportedError`` to refuse them."""
        return settings

    def plan(self, tasks: list[list[str]]) -> list[list[str]]:
        """The tasks to learn, given those that the settings describe: once for classes and once for domains."""
        return tasks

    @property
    def rounds(self) -> int:
        return self.settings.training.rounds

    def before_task(self) -> None:
        """The head has grown, and no round has run yet."""

    def choose_sites(self) -> list[str]:
        """The sites to invite to this round."""
        return self.sample_sites(dict.fromkeys(self.sites.names, 1))

    def payload(self, site: str) -> Payload:
        """What a site gets with the model in each round. Each bundle travels only when it changes."""
        return Payload()

    def check_reply(self, reply: Payload) -> None:
        """Raise ``ValueError`` to drop a round's reply for what it holds besides the model and the companion."""

    def combine(self, updates: dict[str, Update]) -> dict[str, Tensor]:
        """The next global weights, from the checked replies in order of site name. The companion is averaged too."""
        uniform = self.settings.federation.weighting == "uniform"
        shares = [1 if uniform else update.examples for update in updates.values()]
        if COMPANION in self.state.bundles:
            companions = [update.payload.bundles[COMPANION].tensors() for update in updates.values()]
            self.state.bundles[COMPANION] = Bundle.of(average(companions, shares))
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

    def predictors(self) -> Iterable[Classifier]:
        """Several, where each site has its own. Accuracy is their mean, and the first is published."""
        return [self.predictor()]

    # What the hooks can use.

    def sample_sites(self, weights: Mapping[str, float]) -> list[str]:
        """A round's share of these sites, drawn without replacement in proportion to their positive weights."""
        purpose = (self.settings.seed, self.task.index, self.round, "participation")
        # Each site's key is its own, so one that is absent changes nothing for the others.
        keys = {site: Random(derive_seed(*purpose, site)).expovariate(weight) for site, weight in weights.items()}
        return sorted(sorted(keys, key=keys.__getitem__)[: self.sites.round_size])

    def share_companion(self, network: nn.Module) -> None:
        """Have this network trained and averaged beside the model. It takes over an earlier one's weights."""
        if COMPANION in self.state.bundles:
            take_over(network, self.state.bundles[COMPANION].tensors())
        self.state.bundles[COMPANION] = Bundle.of(network.state_dict())

    def ask_all(self, exchange: Exchange[Answer], request: Payload | None = None) -> dict[str, Answer]:
        """Ask every site that has images of this task, chosen or not, with the global model. An absence is named."""
        model = Payload(bundles={MODEL: self.model.pack(self.settings.federation.transport)})
        requests = {site: model | (self.payload(site) if request is None else request) for site in self.sites.holders}
        return self.sites.ask(exchange, requests)

    def record(self, key: str, value: Any) -> None:
        """Set this task's entry in the list ``key`` of results.json."""
        entries = self.state.values.setdefault("records", {}).setdefault(key, [])
        entries[self.task.index :] = [*[None] * (self.task.index - len(entries)), value]

    # Flower's interface, which the runner calls.

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        model = Payload(dict(config), from_arrays(arrays))
        if COMPANION in self.state.bundles:
            model.bundles[COMPANION] = self.state.bundles[COMPANION]
        self.round = server_round
        self.invited = self.choose_sites()
        return [
            self.sites.message(site, "train", model | self.payload(site), round=server_round) for site in self.invited
        ]

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[ArrayRecord, MetricRecord]:
        like = self.model.state_dict()
        companion = self.state.bundles[COMPANION].tensors() if COMPANION in self.state.bundles else None

        def read(payload: Payload) -> Update:
            if companion is not None:
                read_like(payload.bundles[COMPANION], companion)
            self.check_reply(payload)
            return read_update(payload, like)

        updates = sift(replies, read, quorum_size(self.settings.federation.quorum, self.sites.round_size))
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
