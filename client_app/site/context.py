"""A site for the length of one message: its settings, its images and its stored state."""

from functools import cached_property, partial
from typing import Any

import numpy as np

from can_flower.data.images import ImageSet
from can_flower.data.tasks import Task
from can_flower.errors import RefusalError
from can_flower.messages import FROZEN_SUFFIX, Bundle, Payload
from can_flower.messages.envelope import Envelope, MissingError, Receipt
from can_flower.storage.files import BundleStore
from can_flower.training.compute import Compute
from client_app.guard.policy import Policy
from client_app.site import decoded, process_cache
from client_app.site.kinds import kind_of
from client_app.site.node import Node


class Site:
    """What a handler works with. Its ``SiteKind`` decides where the files lie and which images are its own."""

    def __init__(self, node: Node, envelope: Envelope, policy: Policy | None = None) -> None:
        self.name: str = node.name or envelope.site or ""
        if envelope.site not in (None, self.name):
            raise RefusalError(f"this node is no longer the site {envelope.site!r}.")
        kind = kind_of(node, envelope, policy)
        self.node, self.policy = node, policy
        self.envelope, self.settings = kind.envelope, kind.settings
        self.secrets, self.account = kind.secrets, kind.account
        self.task = Task(envelope.history, envelope.domains)
        self.compute = Compute.choose(self.settings.training, kind.sites_per_machine).activate()
        self.ledgers, self.instructions = kind.ledgers, kind.instructions
        self.images = kind.images(self.compute)
        self.states = BundleStore(kind.home / "states")
        self.received = BundleStore(kind.received, durable=False)
        self.receipt = Receipt(site=self.name, state=envelope.state)
        self.release: str | None = None
        """The name, in the privacy account, of the noisy answer that the reply holds."""
        self.disclosure: dict[str, Any] = {}
        """What the audit log says of the reply, besides its contents."""
        self.amended: np.ndarray | None = None
        """The hashes of the pictures behind an amendment."""
        self.vouched = 1
        """How many sites of a masked sum are known to be real, this one included. They share the noise."""
        self.request = Payload()

    @cached_property
    def training_images(self) -> ImageSet:
        """The site's training images of the task. A privacy budget may put fewer in their place."""
        return self.images.training(self.task)

    @cached_property
    def summed_images(self) -> ImageSet:
        """The images behind the answer. A handler that sums fewer puts those in their place."""
        return self.training_images

    def receive(self, request: Payload) -> None:
        """Store the bundles that travel once, or add them from the store, and make the models whole again."""
        bundles = dict(request.bundles)
        for name, digest in self.envelope.digests.items():
            store = BundleStore(decoded.folder_of(self.received.directory, name), durable=False)
            if name in bundles:
                store.keep_only([])
                store.put(bundles[name])
            bundles[name] = process_cache.keep(("received", name), digest, partial(_stored, store, digest))
        for name in [name.removesuffix(FROZEN_SUFFIX) for name in bundles if name.endswith(FROZEN_SUFFIX)]:
            bundles[name] = _joined(name, bundles[name], bundles.pop(name + FROZEN_SUFFIX))
        self.request = Payload(request.values, bundles)


def _stored(store: BundleStore, digest: str) -> Bundle:
    if bundle := store.get(digest):
        return bundle
    raise MissingError("bundles")


def _joined(name: str, head: Bundle, backbone: Bundle) -> Bundle:
    """Return the whole model, from a head and the frozen backbone that travels apart from it."""

    def join() -> Bundle:
        return Bundle.of(backbone.tensors() | head.tensors())

    return process_cache.keep(("joined", name), (head, backbone), join)
