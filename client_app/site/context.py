"""A site for the length of one message: its settings, its images and its stored state."""

from functools import partial
from typing import Any

import torch

from can_flower.data.tasks import Task
from can_flower.errors import RefusalError
from can_flower.head.exchanges import Moments
from can_flower.imports import import_object
from can_flower.messages import FROZEN, MODEL, Bundle, Payload
from can_flower.messages.envelope import Envelope, MissingError, Receipt
from can_flower.models.classifier import Classifier
from can_flower.storage.files import BundleStore
from can_flower.training import seeds
from can_flower.training.compute import Compute
from can_flower.training.transfers import move_all
from client_app.guard.policy import Policy
from client_app.learners.base import Job, Learner
from client_app.site import process_cache
from client_app.site.kinds import kind_of
from client_app.site.node import Node


class Site:
    def __init__(self, node: Node, envelope: Envelope, policy: Policy | None = None) -> None:
        self.name: str = node.name or envelope.site or ""
        if envelope.site not in (None, self.name):
            raise RefusalError(f"this node is no longer the site {envelope.site!r}.")
        kind = kind_of(node, envelope)
        self.node, self.policy = node, policy
        self.envelope, self.settings = kind.envelope, kind.settings
        self.secrets, self.account = kind.secrets, kind.account
        self.task = Task(envelope.history, envelope.domains)
        self.compute = Compute.choose(self.settings.training, kind.sites_per_machine).activate()
        self.images = kind.images(self.compute)
        self.states = BundleStore(kind.home / "states")
        self.received = BundleStore(kind.received, durable=False)
        self.receipt = Receipt(site=self.name, state=envelope.state)
        self.disclosure: dict[str, Any] = {}
        """What the audit log says of the reply, besides its contents."""

    def _model(self, weights: Bundle) -> Classifier:
        """Sites that share a process and a GPU send the global weights there once."""
        model = process_cache.keep("model", (self.envelope.session, self.compute), self._build_model)
        device = self.compute.device
        if device.type == "cpu":
            return model.load(weights.tensors())
        return model.load(process_cache.keep("weights", (device, weights), lambda: move_all(weights.tensors(), device)))

    def _build_model(self) -> Classifier:
        model = self.compute.place(Classifier(self.settings))
        if self.settings.training.compile:  # The head grows, so it stays outside, and one compilation lasts.
            model.backbone.compile(dynamic=True)
        return model

    def run_learner(self, request: Payload) -> Payload:
        """Train or answer, from the state that the server last accepted, and store the state that it leaves."""
        envelope, settings = self.envelope, self.settings
        repeat = () if envelope.repeat is None else (envelope.repeat,)
        purpose: tuple[int | str, ...] = (self.task.index, envelope.round, self.name, envelope.exchange, *repeat)
        model = self._model(request.bundles[MODEL]) if MODEL in request.bundles else None
        data, state = self.images.training(self.task), self._accepted_state()
        random = seeds.generator(self.compute.device, settings.seed, *purpose)
        job = Job(self.name, settings, self.task, envelope.round, request, model, data, state, self.compute, random)
        learner: Learner = import_object(envelope.learner)(job)
        torch.manual_seed(seeds.derive_seed(settings.seed, *purpose, "layers"))
        answer = learner.answer(envelope.exchange) if envelope.exchange else learner.train()
        if envelope.round or envelope.exchange == Moments.terms.name:
            self.images.note_learnt(self.task, 1 if envelope.round else request.values["minimum_count"])
        self.receipt.state = self.states.put(Bundle.of(learner.state)) if learner.state else None
        self.states.keep_only([self.receipt.state, envelope.state, envelope.checkpointed_state])
        return answer

    def _accepted_state(self) -> dict[str, torch.Tensor]:
        if not self.envelope.state:
            return {}
        state = self.states.get(self.envelope.state)
        if state is None:
            self.receipt.note = "its stored state is lost, so it goes on without"
        return state.tensors() if state else {}

    def complete(self, request: Payload) -> Payload:
        """Store the bundles that travel once, or add them from the store, and make the models whole again."""
        bundles = dict(request.bundles)
        for name, digest in self.envelope.digests.items():
            store = BundleStore(self.received.directory / name.encode().hex(), durable=False)
            if name in bundles:
                store.keep_only([])
                store.put(bundles[name])
            bundles[name] = process_cache.keep(("received", name), digest, partial(_stored, store, digest))
        for name in [name.removesuffix(FROZEN) for name in bundles if name.endswith(FROZEN)]:
            bundles[name] = _joined(name, bundles[name], bundles.pop(name + FROZEN))
        return Payload(request.values, bundles)


def _stored(store: BundleStore, digest: str) -> Bundle:
    if bundle := store.get(digest):
        return bundle
    raise MissingError("bundles")


def _joined(name: str, head: Bundle, backbone: Bundle) -> Bundle:
    return process_cache.keep(
        ("joined", name), (head, backbone), lambda: Bundle.of(backbone.tensors() | head.tensors())
    )
