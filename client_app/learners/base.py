"""The base of every method's site half. On its own it fine-tunes."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from can_flower.config import Declared, Half, Section, Settings
from can_flower.data.images import Batch, ImageSet
from can_flower.data.tasks import Task
from can_flower.messages import ANSWER, COMPANION, MODEL, Bundle, Payload, Tensors
from can_flower.messages.envelope import MissingError
from can_flower.messages.exchange import Exchange, answers, handler_name
from can_flower.messages.training import Train
from can_flower.models.classifier import Classifier, freeze
from can_flower.models.descriptor import DescriptorOptions
from can_flower.training import loop
from can_flower.training.compute import Compute, Module
from client_app.site import process_cache


@dataclass(frozen=True)
class Job:
    """All that a learner is given for one message."""

    site: str
    settings: Settings
    task: Task
    round: int
    request: Payload
    model: Classifier | None
    data: ImageSet
    state: dict[str, Tensor]
    compute: Compute
    random: torch.Generator


class Learner:
    """A method's hooks at a site. It lives for one message, and what it leaves in ``state`` is there for the next."""

    class Options(Section):
        cross_entropy: Literal["new", "all"] = "new"
        """Over the ``new`` classes' logits, or ``all``. A task with an old class or only one class always uses all.
        ``fedcil`` and the methods with a cache refuse ``new``."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.settings = job.settings
        self.task = job.task
        self.state = job.state
        self.data = self.training_images()

    @cached_property
    def options(self: Half[Declared]) -> Declared:
        return cast(Declared, self.Options.pick(self.settings.method))

    def training_images(self) -> ImageSet:
        """Return the images to train on, which become ``data``."""
        return self.job.data

    @cached_property
    def model(self) -> Classifier:
        if self.job.model is None:
            raise MissingError("model")
        return self.job.model

    def loss(self, batch: Batch) -> Tensor:
        """Return the loss of one step."""
        return self.cross_entropy(self.model(batch.images), batch.labels)

    def batches(self) -> Iterator[Batch]:
        """Return a round's batches."""
        return self.data.epochs(self.settings.training.epochs, self.settings, self.job.random)

    def train(self) -> Payload:
        """Train for one round, and return the reply."""
        trained = nn.ModuleList([self.model, self.companion])
        return self.round_reply(loop.train(trained, self.loss, self.batches(), self.round_lr, self.job.compute))

    def round_reply(self, loss: float) -> Payload:
        """Return the reply with the model as it stands, and the companion if there is one."""
        bundles = {MODEL: self.model.pack(self.settings.federation.transport)}
        if self.companion is not None:
            bundles[COMPANION] = Bundle.of(self.companion.state_dict())
        return Payload({"examples": len(self.data), "loss": loss}, bundles)

    def build_companion(self) -> nn.Module | None:
        """Return the network whose weights the strategy keeps as its companion."""
        return None

    @cached_property
    def companion(self) -> Any:
        """The network of ``build_companion`` with this round's weights, or ``None``."""
        network = self.build_companion()
        return None if network is None else self.load_received(COMPANION, network)

    def load_received(self, name: str, network: Module) -> Module:
        """Return the network, on the device, with the weights that the strategy sent under this name."""
        network.load_state_dict(self.job.request.bundles[name].tensors())
        return self.job.compute.place(network)

    def drop_state(self, prefix: str) -> None:
        """Drop the tensors of the state whose names start with ``prefix``."""
        self.state = {name: tensor for name, tensor in self.state.items() if not name.startswith(prefix)}

    @property
    def round_lr(self) -> float:
        """This round's learning rate, or outside a round the last round's."""
        settings = self.settings.training
        return loop.learning_rate(settings, (self.job.round or settings.rounds) - 1, self.task.index)

    def round_answer(self) -> Tensors:
        """Return what the method's own subclass of ``Train`` declares besides the weights, after ``train``."""
        return {}

    @answers(Train)
    def _round(self, request: Train) -> Payload:
        reply = self.train()
        answer = self.round_answer()
        return reply | Payload(bundles={ANSWER: Bundle.of(answer)}) if answer else reply

    @classmethod
    def handler_of(cls, exchange: type[Exchange]) -> str | None:
        """Return the name of the method that is marked as answering this exchange."""
        members = {name: each for base in reversed(cls.__mro__) for name, each in vars(base).items()}
        return handler_name(exchange, members)

    def answer(self, request: Exchange) -> Any:
        """Answer a request, by calling the handler of its exchange."""
        return getattr(self, str(self.handler_of(type(request))))(request)

    def frozen(self, name: str) -> Classifier:
        """Return a model that the strategy sent under this name, ready for inference."""
        return frozen_model(name, self.job.request.bundles[name], self.settings, self.job.compute)

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return the cross-entropy over the new classes or over all, adjusted for this site's skew if that is set."""
        if self.settings.training.logit_adjustment:
            logits = logits + self._log_counts
        first = self.task.old_count
        # CE_new has no place for old labels, and learns nothing from a single class.
        if self.options.cross_entropy == "all" or min(self.task.classes) < first or len(self.task.classes) == 1:
            return functional.cross_entropy(logits, labels)
        return functional.cross_entropy(logits[:, first:], labels - first)

    @cached_property
    def _log_counts(self) -> Tensor:
        return self.data.class_counts(len(self.task.names)).log1p()


def frozen_model(
    slot: str, weights: Bundle, settings: Settings, compute: Compute, descriptor: DescriptorOptions | None = None
) -> Classifier:
    """Return a model with these weights, ready for inference. The process keeps the last one of each slot."""

    def build() -> Classifier:
        return freeze(Classifier(settings, descriptor).load(weights.tensors()), compute)

    return process_cache.keep(("frozen", slot), (weights.digest, descriptor, settings, compute), build)
