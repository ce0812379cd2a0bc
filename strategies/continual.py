"""The base of every method's server half. On its own it is federated averaging."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from random import Random
from typing import Any, cast

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from torch import nn

from can_flower.config import Declared, Half, Settings
from can_flower.console import say
from can_flower.data.tasks import Task
from can_flower.head.exchanges import HeadOptions
from can_flower.messages import COMPANION, FEWEST_IN_A_SUM, MODEL, Bundle, Payload, Tensors, from_arrays, to_arrays
from can_flower.messages.exchange import Exchange
from can_flower.messages.training import Train, Update
from can_flower.methods.table import method_of
from can_flower.models.classifier import Classifier, take_over
from can_flower.training.compute import Compute
from can_flower.training.seeds import derive_seed
from strategies.defence.label_check import check_before_training
from strategies.defence.suspects import Rule
from strategies.federation.arrivals import Delivered
from strategies.federation.loop import Federation
from strategies.federation.roster import Roster
from strategies.federation.totals import Totals


class ContinualStrategy(Strategy):
    """A method's hooks on the server. Whatever must outlive a crash belongs in ``state``."""

    class Options(HeadOptions):
        pass

    task: Task
    sites: Federation

    def __init__(self, settings: Settings, model: Classifier, compute: Compute) -> None:
        self.settings = settings
        self.model = model
        self.compute = compute
        self.method = method_of(settings)
        self.state = Payload()
        self.round = 0
        self.invited: list[str] = []
        self.accepted: list[str] = []
        self.open_resources()

    @cached_property
    def options(self: Half[Declared]) -> Declared:
        return cast(Declared, self.Options.pick(self.settings.method))

    # The hooks, in the order in which they are called.

    @classmethod
    def adapt_settings(cls, settings: Settings) -> Settings:
        """Return the settings that this method needs, or raise ``UnsupportedError`` to refuse them."""
        return settings

    def open_resources(self) -> None:
        """Load what the method needs from disk, so that a fault shows before any site works."""

    def rules(self) -> Mapping[type[Exchange], Rule]:
        """Return the method's own bounds on single sites' answers, by exchange, for the defence to apply."""
        return {}

    def plan(self, tasks: list[list[str]]) -> list[list[str]]:
        """Return the tasks to learn, given those that the settings describe: once for classes, once for domains."""
        return tasks

    @property
    def rounds(self) -> int:
        return self.settings.training.rounds if self.method.round else 0

    def before_task(self) -> None:
        """Prepare a task. The head has grown, and no round has run yet."""

    def round_fields(self) -> dict[str, Any]:
        """Return the fields that the method's own subclass of ``Train`` adds to a round's request."""
        return {}

    def choose_sites(self) -> list[str]:
        """Return the sites to invite to this round."""
        return self.sample_sites(dict.fromkeys(self.sites.names, 1))

    def payload(self, site: str) -> Payload:
        """Return what a site gets with the model in each round. Each bundle travels only when it changes."""
        return Payload()

    def combine(self, updates: dict[str, Update]) -> Tensors:
        """Return the next global weights, from the screened updates in order of site name, and average the companion.

        A method that needs only sums and means overrides ``next_weights`` instead, and so keeps secure sums.
        """
        totals = self._totals(updates)
        weights = self.next_weights(totals)
        if COMPANION in self.state.bundles:
            self.state.bundles[COMPANION] = Bundle.of(totals.mean(COMPANION))
        return weights

    def next_weights(self, totals: Totals) -> Tensors:
        """Return the next global weights from the round's sums and means."""
        return totals.mean(MODEL)

    def after_task(self) -> None:
        """Conclude a task. ``model`` is its final global model."""

    # What the hooks can use.

    def sample_sites(self, weights: Mapping[str, float]) -> list[str]:
        """Draw a round's sites without replacement, in proportion to their positive weights."""
        purpose = (self.settings.seed, self.task.index, self.round, "participation")
        # Each site's key is its own, so one that is absent changes nothing for the others.
        keys = {site: Random(derive_seed(*purpose, site)).expovariate(weight) for site, weight in weights.items()}
        fewest = FEWEST_IN_A_SUM if self.sites.masked else 1
        return sorted(sorted(keys, key=keys.__getitem__)[: max(fewest, self.sites.roster.round_size)])

    def share_companion(self, network: nn.Module) -> None:
        """Have this network trained and averaged beside the model. It takes over an earlier one's weights."""
        if COMPANION in self.state.bundles:
            take_over(network, self.state.bundles[COMPANION].tensors())
        self.state.bundles[COMPANION] = Bundle.of(network.state_dict())

    def record(self, key: str, value: Any) -> None:
        """Set this task's entry in the list ``key`` of results.json."""
        entries = self.state.values.setdefault("records", {}).setdefault(key, [])
        entries[self.task.index :] = [*[None] * (self.task.index - len(entries)), value]

    # What the run calls.

    def connect(self, roster: Roster) -> None:
        """Give the strategy its ``sites``, once its ``state`` is restored."""
        self.sites = Federation(roster, self.model, self.state)
        self.sites.defence.rules.update(self.rules())

    def run_round(self, number: int, model: Bundle) -> tuple[Bundle, dict[str, Any]]:
        """Run a round from the global model as it travels, and return the next one with the round's figures."""
        train = self._begin_round(number, model)
        if number == 1:
            check_before_training(self.sites, self.model, self.options.minimum_count)
        return self._end_round(self.sites.each(train, self._invite, round=number))

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        """Take the first step of ``run_round``, for a caller that delivers the messages itself."""
        train = self._begin_round(server_round, from_arrays(arrays)[MODEL])
        attempt, requests = self.sites.invite(train, self._invite, round=server_round)
        return [attempt.message(site, Payload(dict(config)) | request) for site, request in requests.items()]

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[ArrayRecord, MetricRecord]:
        """Take the other steps of ``run_round``, from the replies to those messages."""
        train = self._begin_round(server_round, self.sites.global_model().bundles[MODEL])
        delivered = Delivered(self.sites.roster, replies)
        weights, figures = self._end_round(self.sites.each(train, self.invited, round=server_round, arrivals=delivered))
        return to_arrays({MODEL: weights}), MetricRecord(figures)

    def configure_evaluate(self, *arguments: Any, **named: Any) -> Iterable[Message]:
        """Send nothing: evaluation belongs to the run, so that no strategy sees its images."""
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        return None

    def summary(self) -> None:
        say(f"Method {self.settings.method['name']}, model {self.settings.model.name}, seed {self.settings.seed}.")

    def _begin_round(self, number: int, model: Bundle) -> Train:
        assert self.method.round
        self.round = number
        companion = self.state.bundles.get(COMPANION)
        return self.method.round(settings=self.settings, model=model, companion=companion, **self.round_fields())

    def _invite(self) -> dict[str, Payload]:
        torch.manual_seed(derive_seed(self.settings.seed, self.task.index, self.round, "invitation"))
        self.invited = self.choose_sites()
        return {site: self.payload(site) for site in self.invited}

    def _end_round(self, updates: dict[str, Update]) -> tuple[Bundle, dict[str, Any]]:
        torch.manual_seed(derive_seed(self.settings.seed, self.task.index, self.round))
        self.accepted = [site for site, contribution in self.sites.answered.items() if contribution in updates]
        timing = self.sites.arrivals.end_round()
        if self.round == self.rounds and (time := self.sites.arrivals.end_task()) is not None:
            self.record("simulated_time", time)
        if not updates:
            return self.model.pack(), {"loss": 0.0, "examples": 0} | timing
        totals = self._totals(updates)
        return Bundle.of(self.combine(updates)), {"loss": totals.loss, "examples": totals.examples} | timing

    def _totals(self, updates: dict[str, Update]) -> Totals:
        frozen = self.model.backbone.state_dict(prefix="backbone.") if self.model.frozen else {}
        return Totals(updates, self.settings.federation.weighting, frozen)
