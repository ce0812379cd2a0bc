"""The base of every method's server half. On its own it is federated averaging."""

from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from operator import attrgetter
from random import Random
from typing import Any, cast

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Strategy
from torch import nn

from can_flower.config import PATCH_NETWORKS, Declared, Half, Settings
from can_flower.console import say
from can_flower.data.tasks import Task
from can_flower.errors import UnsupportedError
from can_flower.messages import ANSWER, COMPANION, MODEL, REPORT, Bundle, Payload, Tensors, from_arrays, to_arrays
from can_flower.messages.envelope import Report
from can_flower.messages.exchange import Layout, Question, checked, like
from can_flower.models.classifier import Classifier, take_over
from can_flower.training.compute import Compute
from can_flower.training.seeds import derive_seed
from can_flower.training.transfers import on_host
from strategies.defence.label_check import check_labels
from strategies.federation.arrivals import SimulatedArrivals
from strategies.federation.late import LateRounds
from strategies.federation.masked import REPORT_LAYOUT, MaskedSum, MaskedTotals
from strategies.federation.round import Answer, Round
from strategies.federation.sites import Exchange, Requests, Sites
from strategies.federation.totals import Totals, Update
from strategies.heads.gaussian import HeadOptions, solve_head


class ContinualStrategy(Strategy):
    """Decides what the runner does. Whatever must outlive a crash belongs in ``state``."""

    class Options(HeadOptions):
        pass

    REFUSES: tuple[str, str] | None = None
    """A setting that must be off, and why."""
    FROZEN: tuple[str, ...] = ()
    """The options that ``extend`` cannot change, because stored state depends on them."""

    SETS_ASIDE = False
    """Whether nothing but the Gaussian head learns, so that images can calibrate it first and enter it afterwards."""

    task: Task
    sites: Sites
    set_aside = 0.0

    def __init__(self, settings: Settings, model: Classifier, compute: Compute) -> None:
        self.settings, self.model, self.compute = settings, model, compute
        self.state, self.round = Payload(), 0
        self.invited: list[str] = []
        self.accepted: list[str] = []
        if settings.model.name in PATCH_NETWORKS and settings.method["name"] != "closed-form":
            raise UnsupportedError(f"{settings.model.name} is fitted and never trained. Set method.name=closed-form.")
        self.open_resources()

    @cached_property
    def options(self: Half[Declared]) -> Declared:
        return cast(Declared, self.Options.pick(self.settings.method))

    # The hooks, in the order in which they are called.

    @classmethod
    def adapt_settings(cls, settings: Settings) -> Settings:
        """The settings that this method needs, when they are read. It raises ``UnsupportedError`` to refuse them."""
        if cls.REFUSES and attrgetter(cls.REFUSES[0])(settings):
            raise UnsupportedError(cls.REFUSES[1])
        return settings

    def open_resources(self) -> None:
        """Load what the method needs from disk, so that a fault shows before any site works."""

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

    def round_question(self) -> Question | None:
        """Declares what a round's reply holds besides the model and the companion."""
        return None

    def check_reply(self, reply: Payload) -> None:
        """Raise ``ValueError`` to drop a round's reply for what it holds besides the model and the companion."""

    def combine(self, updates: dict[str, Update]) -> Tensors:
        """The next global weights, from the checked replies in order of site name. The companion is averaged too.

        The defence has already left out, shortened or capped those that it must.
        A method overrides this only if it needs the sites' own replies, and otherwise ``next_weights``.
        """
        return self._from_totals(self._totals(updates))

    def next_weights(self, totals: Totals) -> Tensors:
        """The same from sums and means alone."""
        return totals.mean(MODEL)

    def after_task(self) -> None:
        """``model`` is the task's final global model."""

    def predictors(self) -> Iterable[Classifier]:
        """The model to evaluate and publish. With one for each site, accuracy is their mean and the first is published.

        Training goes on from ``model``, whatever these are.
        """
        if self.options.head != "gaussian":
            return [self.model]
        return [solve_head(self.model, self.options, self.settings, self.state, self.sites, self.set_aside)]

    # What the hooks can use.

    def sample_sites(self, weights: Mapping[str, float]) -> list[str]:
        """A round's share of these sites, drawn without replacement in proportion to their positive weights."""
        purpose = (self.settings.seed, self.task.index, self.round, "participation")
        # Each site's key is its own, so one that is absent changes nothing for the others.
        keys = {site: Random(derive_seed(*purpose, site)).expovariate(weight) for site, weight in weights.items()}
        return sorted(sorted(keys, key=keys.__getitem__)[: self.sites.roster.round_size])

    def share_companion(self, network: nn.Module) -> None:
        """Have this network trained and averaged beside the model. It takes over an earlier one's weights."""
        if COMPANION in self.state.bundles:
            take_over(network, self.state.bundles[COMPANION].tensors())
        self.state.bundles[COMPANION] = Bundle.of(network.state_dict())

    def ask_all(self, exchange: Exchange[Answer], request: Payload | None = None) -> dict[str, Answer]:
        """Ask every site that has images of this task, chosen or not, with the global model. An absence is named."""
        model, holders = self.sites.global_model(), self.sites.roster.holders
        requests = {site: model | (self.payload(site) if request is None else request) for site in holders}
        return self.sites.ask(exchange, requests)

    def record(self, key: str, value: Any) -> None:
        """Set this task's entry in the list ``key`` of results.json."""
        entries = self.state.values.setdefault("records", {}).setdefault(key, [])
        entries[self.task.index :] = [*[None] * (self.task.index - len(entries)), value]

    # A round of training.

    def run_round(self, number: int, model: Bundle) -> tuple[Bundle, dict[str, Any]]:
        """From the global model as it travels to the next one, and the round's figures."""
        self.round, invite = number, partial(self._invite, Payload(bundles={MODEL: model}))
        if number == 1 and self.sites.watch.defends:
            check_labels(self.sites, self.options.minimum_count)
        if self.settings.federation.secure_sums:
            return self._masked_round(invite)
        if self.settings.federation.staleness or self.settings.federation.slow_sites:
            return self._timed_round(model, invite)
        return self._conclude_round(self._training(number, model).run(invite, dict))

    def update_reader(self, sent: Bundle) -> Callable[[Payload], Update]:
        """Decodes and checks the reply of a site that has trained this model. A frozen backbone is put back."""
        frozen, question = self._frozen_weights(), self.round_question()
        shared = self._layouts()
        layout = shared.pop(MODEL)

        def read(reply: Payload) -> Update:
            parts = {name: checked(reply.bundles[name].tensors(), each) for name, each in shared.items()}
            parts |= {ANSWER: question.read(reply)} if question else {}
            self.check_reply(reply)
            weights, report = checked(reply.bundles[MODEL].tensors(), layout), Report.model_validate(reply.values)
            return Update(sent.tensors() | weights if frozen else weights, report.examples, report.loss, reply, parts)

        return read

    @cached_property
    def _late(self) -> LateRounds:
        return LateRounds(self.sites, self.state)

    def _timed_round(self, model: Bundle, invite: Callable[[], Requests]) -> tuple[Bundle, dict[str, Any]]:
        late, last = self._late, self.round == self.rounds
        if late.staleness:
            updates = late.run(self.round, last, invite, self.update_reader(model))
        else:
            updates = self._training(self.round, model).run(invite, dict)
        if isinstance(clock := late.arrivals, SimulatedArrivals):
            if not late.staleness:
                clock.pass_round(self.round, self.invited)
            if last:
                self.record("simulated_time", clock.end_task())
        weights, figures = self._conclude_round(updates)
        return weights, figures | ({"late": late.lateness} if late.lateness else {})

    def screened(self, updates: dict[str, Update], number: int) -> dict[str, Update]:
        """The updates to the global model as the defence lets them count. With or without it, odd ones are named."""
        frozen = self._frozen_weights()
        start = {name: each.tensors() for name, each in self.state.bundles.items() if name == COMPANION}
        start[MODEL] = on_host({name: each for name, each in self.model.state_dict().items() if name not in frozen})
        return self.sites.watch.updates(updates, start, number)

    def _layouts(self) -> dict[str, Layout]:
        """Of the trained part of the model, and of the companion if there is one."""
        frozen = self._frozen_weights()
        layouts = {name: like(each.tensors()) for name, each in self.state.bundles.items() if name == COMPANION}
        return layouts | {
            MODEL: like({name: each for name, each in self.model.state_dict().items() if name not in frozen})
        }

    def _masked_round(self, invite: Callable[[], Requests]) -> tuple[Bundle, dict[str, Any]]:
        answer = {ANSWER: question.layout()} if (question := self.round_question()) else {}
        masked = MaskedSum(self._layouts() | answer | {REPORT: REPORT_LAYOUT})
        training = self.sites.masked_round("train", masked, True, round=self.round)
        training.run(invite, masked.gather)
        torch.manual_seed(derive_seed(self.settings.seed, self.task.index, self.round))
        self.accepted, weighting = training.counted, self.settings.federation.weighting
        totals = MaskedTotals(masked, len(self.accepted), weighting, self._frozen_weights())
        return Bundle.of(self._from_totals(totals)), {"loss": totals.loss, "examples": totals.examples}

    def _from_totals(self, totals: Totals) -> Tensors:
        weights = self.next_weights(totals)
        if COMPANION in self.state.bundles:
            self.state.bundles[COMPANION] = Bundle.of(totals.mean(COMPANION))
        return weights

    def _training(self, number: int, model: Bundle) -> Round[Update]:
        self.round = number
        return self.sites.round("train", self.update_reader(model), True, round=number)

    def _invite(self, request: Payload) -> dict[str, Payload]:
        torch.manual_seed(derive_seed(self.settings.seed, self.task.index, self.round, "invitation"))
        if COMPANION in self.state.bundles:
            request |= Payload(bundles={COMPANION: self.state.bundles[COMPANION]})
        self.invited = self.choose_sites()
        return {site: request | self.payload(site) for site in self.invited}

    def _conclude_round(self, updates: dict[str, Update]) -> tuple[Bundle, dict[str, Any]]:
        torch.manual_seed(derive_seed(self.settings.seed, self.task.index, self.round))
        self.sites.roster.delivery.images |= {site: update.examples for site, update in updates.items()}
        if not (kept := self.screened(updates, self.round)):
            self.accepted = []
            return self.model.pack(), {"loss": 0.0, "examples": 0}
        self.accepted, totals = list(kept), self._totals(kept)
        return Bundle.of(self.combine(kept)), {"loss": totals.loss, "examples": totals.examples}

    def _totals(self, updates: dict[str, Update]) -> Totals:
        return Totals(updates, self.settings.federation.weighting, self._frozen_weights())

    def _frozen_weights(self) -> Tensors:
        return self.model.backbone.state_dict(prefix="backbone.") if self.model.frozen else {}

    # The same round through Flower's interface, for a caller that delivers the messages itself, as a unit test does.

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        request = Payload(dict(config), from_arrays(arrays))
        training = self._training(server_round, request.bundles[MODEL])
        return [training.message(site, each) for site, each in self._invite(request).items()]

    def aggregate_train(self, server_round: int, replies: Iterable[Message]) -> tuple[ArrayRecord, MetricRecord]:
        training = self._training(server_round, self.sites.global_model().bundles[MODEL])
        for reply in replies:
            training.receive(reply)
        weights, figures = self._conclude_round(dict(training.answers(len(self.invited))))
        return to_arrays({MODEL: weights}), MetricRecord(figures)

    def configure_evaluate(self, *arguments: Any, **named: Any) -> Iterable[Message]:
        """Nothing: evaluation belongs to the runner, so that no strategy sees its images."""
        return []

    def aggregate_evaluate(self, server_round: int, replies: Iterable[Message]) -> None:
        return None

    def summary(self) -> None:
        say(f"Method {self.settings.method['name']}, model {self.settings.model.name}, seed {self.settings.seed}.")
