"""A frozen backbone is stored once in a run. Weights that contain it have a reference in its place."""

import torch

from can_flower.errors import InputError
from can_flower.messages import Bundle, Tensors, under
from can_flower.storage.files import BundleStore

REFERENCE = "frozen/"
"""Starts the name of an empty tensor, which goes on with the backbone's hash and the prefix of its weights' names."""
PREFIXES = ("backbone.", "backbone.backbone.")
"""Where a model has its backbone, and where the Gaussian head's feature extractor has."""


def backbone_of(model: Bundle) -> Bundle:
    """Return a model's backbone, in the form in which it is stored."""
    return Bundle.of(under(PREFIXES[0], model.tensors()))


def with_reference(weights: Tensors, backbone: Bundle) -> Tensors:
    """Return the weights with a reference in place of this backbone, or as they are if they do not contain it."""
    frozen = backbone.tensors()
    for prefix in PREFIXES if frozen else ():
        own = {prefix + name: each for name, each in frozen.items()}
        if all(name in weights and weights[name].equal(each) for name, each in own.items()):
            rest = {name: each for name, each in weights.items() if name not in own}
            return rest | {f"{REFERENCE}{backbone.digest}/{prefix}": torch.empty(0)}
    return weights


def has_reference(weights: Tensors) -> bool:
    return bool(under(REFERENCE, weights))


def whole(weights: Tensors, store: BundleStore) -> Tensors:
    """Return the weights with the backbone that they refer to, if any."""
    joined = {name: each for name, each in weights.items() if not name.startswith(REFERENCE)}
    for reference in under(REFERENCE, weights):
        digest, _, prefix = reference.partition("/")
        if not (backbone := store.get(digest)):
            raise InputError(f"{store.path(digest)}, the run's frozen backbone, is missing or damaged.")
        joined |= {prefix + name: each for name, each in backbone.tensors().items()}
    return joined
