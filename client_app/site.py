"""A site for the length of one message: its settings, its images and its stored state."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from can_flower import seeds
from can_flower.compute import Compute
from can_flower.config import Settings
from can_flower.data.tasks import Task
from can_flower.errors import InputError
from can_flower.imports import import_object
from can_flower.messages import MODEL, PASS, PROTOCOL, Bundle, Payload
from can_flower.models.classifier import Classifier
from can_flower.storage import BundleStore
from client_app import warm
from client_app.images import SiteImages
from client_app.learners.base import Job, Learner
from client_app.node import Node


class MissingBundleError(Exception):
    """The server left out a bundle that it sent before, and this site no longer has it."""


class Site:
    def __init__(self, node_config: dict[str, Any], envelope: dict[str, Any]) -> None:
        self.node, self.envelope = Node.read(node_config), envelope
        self.name: str = self.node.name or envelope["site"] or ""
        self.receipt: dict[str, Any] = {"protocol": PROTOCOL, "site": self.name}
        if envelope["site"] not in (None, self.name):
            raise InputError(f"this node is no longer the site {envelope['site']!r}.")
        if not re.fullmatch("[0-9a-f]{32}", envelope["run"]):
            raise InputError(f"{envelope['run']!r} is not a run's id.")
        self.settings = settings = Settings.model_validate(envelope["settings"])
        if self.node.state:
            data = {"source": "folders", "path": self.node.data, "holdout": envelope["holdout"], "test_share": 0}
            training = {"device": self.node.device, "threads": self.node.threads or settings.training.threads}
            self.settings = settings.model_copy(
                update={
                    "data": settings.data.model_copy(update=data),
                    "training": settings.training.model_copy(update=training),
                }
            )
            home = self.node.state / envelope["run"]
            decoded, received, sharers = home / "images", home / "received", 1
        else:
            run = Path(envelope["directory"])
            home, decoded, received = (run / "sites" / self.name, run / "cache/train", run / "cache" / self.name)
            sharers = settings.federation.sites
        self.compute = Compute.choose(self.settings.training, sharers).activate()
        self.states = BundleStore(home / "states")
        self.received = BundleStore(received, durable=False)
        self.task = Task(envelope["history"], envelope["domains"])
        task = self.task if envelope["history"] else None
        self.images = SiteImages(self.settings, envelope["share"], task, decoded, envelope["session"], self.compute)

    def model(self, request: Payload) -> Classifier:
        key = (self.envelope["session"], self.compute)
        model = warm.keep("model", key, self._build_model)
        return model.load(request.bundles[MODEL].tensors()) if MODEL in request.bundles else model

    def _build_model(self) -> Classifier:
        model = self.compute.place(Classifier(self.settings))
        if self.settings.training.compile:  # The head grows, so it stays outside, and one compilation lasts.
            model.backbone.compile(dynamic=True)
        return model

    def with_learner(self, request: Payload, act: Callable[[Learner], Payload]) -> Payload:
        """Run a learner from the state that the server last accepted, and store the state that it leaves."""
        envelope, model = self.envelope, self.model(request)
        purpose: tuple[int | str, ...] = (
            self.settings.seed,
            self.task.index,
            envelope["round"],
            self.name,
            envelope["exchange"],
        )
        if PASS in request.values:
            purpose += (request.values[PASS],)
        job = Job(
            site=self.name,
            settings=self.settings,
            task=self.task,
            round=envelope["round"],
            request=self._complete(request),
            model=model,
            data=self.images.training(self.task),
            state=self._accepted_state(),
            compute=self.compute,
            random=seeds.generator(self.compute.device, *purpose),
        )
        learner = import_object(envelope["learner"])(job)
        torch.manual_seed(seeds.derive_seed(*purpose, "layers"))
        answer = act(learner)
        self.receipt["state"] = self.states.put(Bundle.of(learner.state)) if learner.state else None
        self.states.keep_only([self.receipt["state"], envelope["state"], envelope["checkpointed_state"]])
        return answer

    def _accepted_state(self) -> dict[str, torch.Tensor]:
        if not self.envelope["state"]:
            return {}
        state = self.states.get(self.envelope["state"])
        if state is None:
            self.receipt["note"] = "its stored state is lost, so it goes on without"
        return state.tensors() if state else {}

    def _complete(self, request: Payload) -> Payload:
        """Store the bundles that travel once, or add them from the store."""
        bundles = dict(request.bundles)
        for name, digest in self.envelope["digests"].items():
            store = BundleStore(self.received.directory / name.encode().hex(), durable=False)
            if name in bundles:
                store.keep_only([])
                store.put(bundles[name])
            bundles[name] = self._stored(store, name, digest)
        return Payload(request.values, bundles)

    def _stored(self, store: BundleStore, name: str, digest: str) -> Bundle:
        def read() -> Bundle:
            if bundle := store.get(digest):
                return bundle
            raise MissingBundleError

        return warm.keep(("received", name), digest, read)
