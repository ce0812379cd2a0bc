"""A site for the length of one message: its settings, its images and its stored state."""

from functools import partial
from pathlib import Path
from typing import Any

import torch

from can_flower.config import BadSites
from can_flower.data.site_folders import site_folders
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
from client_app.site.images import SiteImages
from client_app.site.learnt import LearntImages
from client_app.site.node import Node


class Site:
    """``secrets`` is the folder of its masking key, and ``account`` that of its privacy account."""

    def __init__(self, node: Node, envelope: Envelope, policy: Policy | None = None) -> None:
        if node.state:  # A message cannot split a deployed site's images, or make it misbehave.
            honest = envelope.settings.model_copy(update={"bad_sites": BadSites()})
            envelope = envelope.model_copy(update={"share": None, "settings": honest})
        self.node, self.envelope, self.policy = node, envelope, policy
        self.disclosure: dict[str, Any] = {}
        """What the audit log says of the reply, besides its contents."""
        self.name: str = self.node.name or envelope.site or ""
        self.receipt = Receipt(site=self.name, state=envelope.state)
        if envelope.site not in (None, self.name):
            raise RefusalError(f"this node is no longer the site {envelope.site!r}.")
        self.settings = settings = envelope.settings
        if self.node.state:
            data = {"source": "folders", "path": self.node.data, "holdout": envelope.split.scoring, "test_share": 0}
            data["site_folders"] = False
            device = {"device": self.node.device, "threads": self.node.threads or settings.training.threads}
            own = {"data": settings.data.model_copy(update=data), "model": self.node.own_model(settings.model)}
            self.settings = settings.model_copy(update=own | {"training": settings.training.model_copy(update=device)})
            home = self.node.state / envelope.run
            decoded, received, sharers = home / "images", home / "received", 1
            self.secrets, self.account = self.node.state, self.node.state / "privacy"
        else:
            run = Path(envelope.directory)
            home, decoded, received = run / "sites" / self.name, run / "cache/train", run / "cache/sites" / self.name
            sharers = settings.federation.sites
            self.secrets, self.account = received, home / "privacy"
            if settings.data.site_folders and self.name:
                self.settings = settings.model_copy(update={"data": site_folders(settings.data)[self.name]})
                decoded /= self.name
        self.compute = Compute.choose(self.settings.training, sharers).activate()
        self.states = BundleStore(home / "states")
        self.received = BundleStore(received, durable=False)
        self.task = Task(envelope.history, envelope.domains)
        learnt = None
        if self.node.state or settings.data.site_folders:
            learnt = LearntImages(home / "learnt", envelope.uncounted.get(self.name, ()))
        self.images = SiteImages(self.settings, envelope, decoded, self.compute, learnt)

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
