"""CAN on the server: per-site budgets before a task, experts and synthesis after it."""

from typing import Annotated, Literal

from pydantic import Field, TypeAdapter
from torch import Tensor

from can_flower.config import Positive, Share
from can_flower.data.images import ImageSet
from can_flower.messages import MODEL, Bundle, Payload
from can_flower.models.classifier import Classifier, freeze
from can_flower.replay.experts import expert_map
from can_flower.replay.synthesis import Synthesis, SynthesisOptions
from strategies.parts.replay import ReplayStrategy
from strategies.replies import Update, read_update
from strategies.sites import Exchange

LOCAL = "local/"

WEIGHTS = TypeAdapter(list[Annotated[float, Field(ge=1, allow_inf_nan=False)]])
SCORES: TypeAdapter[list[float | None]] = TypeAdapter(list[Share | None])


class CanStrategy(ReplayStrategy):
    """From the last round to synthesis, its state also holds the sites' local models."""

    class Options(ReplayStrategy.Options, SynthesisOptions):
        experts: bool = True
        adaptive_budgets: bool = True

    options: Options

    def before_task(self) -> None:
        sites = self.sites.names
        weights = self._profile(sites) if self.task.old_count and self.options.adaptive_budgets else {}
        self.record("forgetting_weights", weights)
        self.record("budgets", {site: self._budgets(weights.get(site)) for site in sites})
        super().before_task()

    def budgets(self, site: str) -> list[int]:
        """A site that missed the profiling has the even buffer."""
        return self.state.values["records"]["budgets"][-1].setdefault(site, self._budgets(None))

    def combine(self, updates: dict[str, Update]) -> dict[str, Tensor]:
        if self.round == self.rounds and self.options.experts:
            self.state.bundles |= {LOCAL + site: update.payload.bundles[MODEL] for site, update in updates.items()}
        return super().combine(updates)

    def synthesise(self, seed: int) -> ImageSet:
        return Synthesis(self.model, self.choose_experts(), self.options, self.settings, self.compute, seed).run()

    def choose_experts(self) -> list[Classifier | None]:
        """Each class's expert, frozen; ``None`` where the global model guides (Eq. 2). Lets the local models go."""
        keys = [key for key in self.state.bundles if key.startswith(LOCAL)]
        local = {key.removeprefix(LOCAL): self.state.bundles.pop(key) for key in keys}
        if self.options.experts and self.settings.federation.participation < 1:
            local |= self._train_once([site for site in self.sites.names if site not in local])
        requests = {site: self.payload(site) | Payload(bundles={MODEL: model}) for site, model in local.items()}
        scores = self.sites.ask(Exchange("expertise", self._read_scores), requests)
        experts = expert_map(scores, len(self.task.names))
        self.record("expertise", scores)
        self.record("experts", dict(zip(self.task.names, experts, strict=True)))
        models = {
            site: freeze(Classifier(self.settings).load(local[site].tensors()), self.compute)
            for site in scores
            if site in experts
        }
        return [None if site is None else models[site] for site in experts]

    def _train_once(self, sites: list[str]) -> dict[str, Bundle]:
        """Local models from the sites that the last round left out, so that every site can be an expert."""
        like, model = self.model.state_dict(), {MODEL: self.model.pack(self.settings.federation.transport)}
        exchange = Exchange("local_model", lambda reply: read_update(reply, like).payload.bundles[MODEL])
        return self.sites.ask(exchange, {site: self.payload(site) | Payload(bundles=model) for site in sites})

    def _profile(self, sites: list[str]) -> dict[str, list[float]]:
        """Forgetting weights, measured on images outside the even buffer (Eqs. 6 and 7)."""
        buffer, probe, sizes = self.pool.for_profiling()
        model = self.model.pack(self.settings.federation.transport)
        bundles = {MODEL: model, "teacher": self.state.bundles["teacher"], "buffer": buffer, "probe": probe}
        request = Payload({"probe_sizes": sizes}, bundles)
        return self.sites.ask(Exchange("profile", self._read_weights), dict.fromkeys(sites, request))

    def _budgets(self, weights: list[float] | None) -> list[int]:
        return self.pool.budgets(weights) if self.task.old_count else []

    def _read_weights(self, payload: Payload) -> list[float]:
        weights = WEIGHTS.validate_python(payload.values["weights"])
        if len(weights) != len(self.task.old_tasks):
            raise ValueError(f"{len(weights)} forgetting weights for {len(self.task.old_tasks)} old tasks")
        return weights

    def _read_scores(self, payload: Payload) -> list[float | None]:
        scores = SCORES.validate_python(payload.values["scores"])
        if len(scores) != len(self.task.names):
            raise ValueError(f"{len(scores)} scores for {len(self.task.names)} classes")
        return scores


class CanPlusOptions(CanStrategy.Options):
    head: Literal["trained", "gaussian"] = "gaussian"
    descriptor: Literal["features", "stages"] = "stages"
    mirror: bool = True
    shrinkage: Positive = 0.02


class CanPlusStrategy(CanStrategy):
    """CAN with other defaults."""

    Options = CanPlusOptions
