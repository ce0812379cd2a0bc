"""CAN on the server: a budget for each site before a task, and synthesis guided by experts after it."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor, nn
from torch.nn import functional

from can_flower.config import Positive, Share, Weight
from can_flower.console import track
from can_flower.data.images import Batch, ImageSet
from can_flower.messages import MODEL, Bundle, Payload, Tensors
from can_flower.messages.exchange import Exchange
from can_flower.messages.training import Update
from can_flower.methods.can import (
    Expertise,
    LocalModel,
    Profile,
    expert_map,
    expertise,
    forgetting_weights,
    navigation_loss,
    synthesis_loss,
)
from can_flower.models.classifier import Classifier, freeze
from can_flower.models.generator import CODE_LENGTH, Generator
from can_flower.replay.losses import gap_loss
from can_flower.training.graphs import Graphed
from can_flower.training.loop import at_fixed_length, descend
from can_flower.training.transfers import move
from strategies.continual import ContinualStrategy
from strategies.defence.suspects import Finding, Rule
from strategies.replay.buffers import Buffers
from strategies.replay.inversion import Inversion, InversionOptions, Schedule
from strategies.teacher import teacher_and

LOCAL = "local/"


class SynthesisSettings(Schedule):
    code_scale: Weight = 0.2
    """The size of a class's code against the noise."""
    code_lr: Positive = 0.1
    """The learning rate of the generator's inputs."""


class CanOptions(InversionOptions):
    synthesis: SynthesisSettings = SynthesisSettings()
    gap_weight: Share = 0.67
    """λ of Eq. 5: the weight of the gap loss against the navigation loss."""
    experts: bool = True
    """False lets the global model guide every class."""
    adaptive_budgets: bool = True
    """False splits every buffer evenly, with no profiling."""


class Synthesis(Inversion):
    """Trains a generator on a task's final models, and makes a pool of labelled images (Eqs. 1 and 3 to 5).

    ``experts[label]`` is that class's frozen expert, or ``None`` where the global model guides.
    """

    def __init__(self, strategy: "CanStrategy", experts: Sequence[Classifier | None]) -> None:
        super().__init__(strategy)
        self.options = strategy.options
        self.schedule = strategy.options.synthesis
        self.experts = experts
        self.generator = self.compute.place(Generator(self.settings.data.image_size, self.schedule))
        self.codes = torch.randn(len(experts), CODE_LENGTH).to(self.compute.device)
        self.reference = self.new_student()
        self.frozen_reference: Classifier | None = None

    def run(self) -> ImageSet:
        """Generate a batch in each round, and return the pool of those after the warm-up."""
        schedule = self.schedule
        for index in track(range(schedule.warmup_rounds + schedule.rounds), "Synthesis"):
            batch = Batch(*self.generate(index))
            if index < schedule.warmup_rounds:
                continue
            self.kept.append(batch)
            if self.options.gap_weight and schedule.reference_steps and len(self.kept) < schedule.rounds:
                self._train_reference()
        return self.pool()

    def generate(self, index: int) -> tuple[Tensor, Tensor]:
        """Optimise the generator and one batch of codes; return the last images and their labels."""
        labels, spans = self.labels_of(index)
        noise = torch.randn(len(labels), CODE_LENGTH, generator=self.random, device=self.compute.device)
        codes = (self.schedule.code_scale * self.codes[labels] + noise).requires_grad_()
        own_codes = {"params": [codes], "lr": self.schedule.code_lr}
        optimiser = self.adam([{"params": self.generator.parameters()}, own_codes], self.schedule.lr)

        def step() -> tuple[Tensor]:
            with self.compute.autocast():
                images = self.generator(codes).float().permute(0, 2, 3, 1)
                loss = self.loss(self.as_input(self.shifted(images - self.black) + self.black), labels, spans)
            descend(optimiser, loss)
            return (images.detach(),)

        graphed = Graphed(step, self.compute, self.random)
        for _ in range(self.schedule.steps):
            (last,) = graphed()
        if self.prior:
            self.prior.end_round()
        return last, labels

    def loss(self, images: Tensor, labels: Tensor, spans: list[tuple[nn.Module | None, int]]) -> Tensor:
        """Return the synthesis loss (Eq. 5) with the prior. ``spans`` gives each expert and its number of rows."""
        experts, sizes = zip(*spans, strict=True)
        server_logits = self.server(images)
        parts = zip(experts, images.split(sizes), server_logits.split(sizes), strict=True)
        guided = [
            logits if expert is None else at_fixed_length(expert, rows, len(images), self.compute)
            for expert, rows, logits in parts
        ]
        gap = gap_loss(self.frozen_reference(images), server_logits, labels) if self.frozen_reference else 0.0
        navigation = navigation_loss(torch.cat(guided), labels)
        return self.with_prior(synthesis_loss(navigation, gap, self.options.gap_weight))

    def labels_of(self, index: int) -> tuple[Tensor, list[tuple[nn.Module | None, int]]]:
        """Return a round's labels, which take the classes in turn and are sorted by expert, and their spans."""
        size = self.schedule.batch_size
        labels = [(index * size + row) % len(self.experts) for row in range(size)]
        rank = {expert: position for position, expert in enumerate(dict.fromkeys(self.experts))}
        labels.sort(key=lambda label: rank[self.experts[label]])
        spans = groupby(self.experts[label] for label in labels)
        return move(torch.tensor(labels), self.compute.device), [(each, len(list(rows))) for each, rows in spans]

    def _train_reference(self) -> None:
        """Train the reference model Π on the images that are kept so far, and on nothing else."""

        def loss(batch: Batch) -> Tensor:
            return functional.cross_entropy(self.reference(batch.images), batch.labels)

        training = self.settings.training
        self.teach(self.reference, loss, self.schedule.reference_steps, training.batch_size, training.lr)
        self.frozen_reference = freeze(self.reference, self.compute)


class CanStrategy(ContinualStrategy):
    """CAN's server half. From a task's last round until synthesis, its state holds the sites' local models."""

    Options = CanOptions
    buffers = cached_property(Buffers)

    def rules(self) -> Mapping[type[Exchange], Rule]:
        return {Expertise: self._check_expertise, Profile: self._check_forgetting}

    def before_task(self) -> None:
        """Measure each site's forgetting, and split its buffer among the old tasks (Eqs. 6 to 8)."""
        sites = self.sites.names
        weights = self._profile(sites) if self.task.old_count and self.options.adaptive_budgets else {}
        self.record("forgetting_weights", weights)
        self.record("budgets", {site: self._budgets(weights.get(site)) for site in sites})

    def payload(self, site: str) -> Payload:
        """Return the teacher and the site's buffer, which is split evenly if the site missed the profiling."""
        budgets = self.state.values["records"]["budgets"][-1]
        budgets.setdefault(site, self._budgets(None))
        return self.buffers.payload(budgets[site])

    def combine(self, updates: dict[str, Update]) -> Tensors:
        """Average the updates. In a task's last round, also keep each as a candidate expert."""
        if self.round == self.rounds and self.options.experts:
            self.state.bundles |= {LOCAL + site: Bundle.of(update.weights) for site, update in updates.items()}
        return super().combine(updates)

    def after_task(self) -> None:
        experts = self.choose_experts()
        self.buffers.renew(Synthesis(self, experts).run())

    def choose_experts(self) -> list[Classifier | None]:
        """Return each class's frozen expert, or ``None`` where the global model guides (Eq. 2).

        The local models are removed from the state.
        """
        keys = [key for key in self.state.bundles if key.startswith(LOCAL)]
        local = {key.removeprefix(LOCAL): self.state.bundles.pop(key) for key in keys}
        if self.options.experts and self.settings.federation.participation < 1:
            local |= self._train_once([site for site in self.sites.names if site not in local])
        requests = {site: self.payload(site) | Payload(bundles={MODEL: model}) for site, model in local.items()}
        answers = self.sites.each(Expertise(classes=len(self.task.names)), requests) if self.options.experts else {}
        scores = {site: [score or None for score in answer["scores"].tolist()] for site, answer in answers.items()}
        experts = expert_map(scores, len(self.task.names))
        self.record("expertise", scores)
        self.record("experts", dict(zip(self.task.names, experts, strict=True)))
        chosen = {site: Classifier(self.settings).load(local[site].tensors()) for site in scores if site in experts}
        models = {site: freeze(model, self.compute) for site, model in chosen.items()}
        return [None if site is None else models[site] for site in experts]

    def _train_once(self, sites: list[str]) -> dict[str, Bundle]:
        """Return a local model from each site that the last round left out, so that it can be an expert too."""
        request = LocalModel(settings=self.settings, model=self.sites.global_model().bundles[MODEL])
        updates = self.sites.each(request, {site: self.payload(site) for site in sites})
        return {site: Bundle.of(update.weights) for site, update in updates.items()}

    def _profile(self, sites: list[str]) -> dict[str, list[float]]:
        """Return each site's forgetting weights, measured on images outside the even buffer (Eqs. 6 and 7)."""
        buffer, probe, sizes = self.buffers.pool.for_profiling()
        replay = teacher_and(self) | Payload(bundles={"buffer": buffer})
        answers = self.sites.each(Profile(probe=probe, probe_sizes=sizes), dict.fromkeys(sites, replay))
        return {site: answer["weights"].tolist() for site, answer in answers.items()}

    def _check_expertise(self, site: str, answer: Tensors) -> Finding | None:
        """Report a site whose score is higher than getting all its images of the class right would give."""
        if (counts := self.sites.images().get(site)) is None:
            return None
        own = dict(zip(self.task.classes, counts, strict=True))
        for label, (name, score) in enumerate(zip(self.task.names, answer["scores"].tolist(), strict=True)):
            most = max(own.get(label, 0), self.buffers.size if label < self.task.old_count else 0)
            if score > (expertise(most, most) or 0):
                return Finding("expertise", f"it claims more expertise on '{name}' than its images could show")
        return None

    def _check_forgetting(self, site: str, answer: Tensors) -> Finding | None:
        """Report a site whose forgetting weight is above 1/ε, the most that Eq. 7 can give."""
        (most,) = forgetting_weights([0], epsilon=self.settings.method["epsilon"])
        claimed = answer["weights"].max()
        reason = f"it claims a forgetting weight of {claimed:.3g}, and method.epsilon allows {most:.3g}"
        return Finding("forgetting", reason) if claimed > most else None

    def _budgets(self, weights: list[float] | None) -> list[int]:
        return self.buffers.pool.budgets(weights) if self.task.old_count else []
