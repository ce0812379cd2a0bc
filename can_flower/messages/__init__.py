"""What travels between the server and a site. Importing this does not import torch."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

if TYPE_CHECKING:
    from torch import Tensor

Tensors = dict[str, "Tensor"]

MODEL = "model"
ANSWER = "model/answer"
COMPANION = "model/companion"
"""A network that a method trains and averages beside the model, and that takes no part in predicting."""
EVERY_ROUND = (MODEL, COMPANION)
"""The bundles that change every round. Sites keep every other bundle, so that it travels once."""

# Keys in a method's state. No method's own keys start with "model/".
CALIBRATION = "model/calibration"
"""The sums that calibrate the model, and the value that is fitted to them."""
RETIRED = "model/retired"
"""The classes that edits have taken out of the model."""

MERGED = "model/merged"
"""Pairs of a label that was merged and the label that has its images now."""
DROPPED = "model/dropped"
"""The labels that the Gaussians still have and the published head does not."""

GAUSSIANS = "gaussians"
FEATURE_EXTRACTOR = "describer"
TEACHER = "teacher"
FROZEN_SUFFIX = "/frozen backbone"
"""Ends the name under which a model's frozen backbone travels, apart from its head and so only once."""

MOST_IMAGES = 2**40
LARGEST = (2 - 2**-23) * 2**127
"""The largest number of float32."""

FEWEST_IN_A_SUM = 2
"""Masks hide a site's answer from the server only in a sum with another's."""
SEALED = "model/sealed"
"""In a masked reply: what the site has encrypted for other sites."""
CENSUS = "model/census/"
"""Starts the name under which the server relays the replies to a census. Sites do not keep those."""

# Error codes in replies, beyond Flower's own.
BAD_INPUT = 100
SITE_FAILED = 101
NOT_FINITE = 102


@dataclass(frozen=True)
class Bundle:
    """Named tensors, frozen as safetensors bytes: one form for messages, caches and checkpoints."""

    data: bytes = field(repr=False)

    @classmethod
    def of(cls, tensors: Mapping[str, Tensor]) -> Bundle:
        from safetensors.torch import save

        from can_flower.training.transfers import on_host

        return cls(save({name: tensor.detach().contiguous() for name, tensor in on_host(tensors).items()}))

    def tensors(self) -> Tensors:
        """Return a fresh copy of the tensors, on the CPU."""
        from safetensors.torch import load

        return dict(sorted(load(self.data).items()))

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.data).hexdigest()


@dataclass
class Payload:
    """JSON values and bundles: a request, an answer, or a method's state."""

    values: dict[str, Any] = field(default_factory=dict)
    bundles: dict[str, Bundle] = field(default_factory=dict)

    def __or__(self, other: Payload) -> Payload:
        return Payload(self.values | other.values, self.bundles | other.bundles)


def head_and_backbone(model: Bundle) -> tuple[Bundle, Bundle]:
    """Split a model's weights into those outside the backbone and those in it."""
    tensors = model.tensors()
    head = {name: tensors.pop(name) for name in list(tensors) if not name.startswith("backbone.")}
    return Bundle.of(head), Bundle.of(tensors)


_last_split = lru_cache(maxsize=2)(head_and_backbone)
"""Caches the split, since every site of a round is sent the same model and teacher."""


def with_frozen_apart(bundles: Mapping[str, Bundle]) -> dict[str, Bundle]:
    """Return the bundles with the backbones of the model and the teacher as bundles of their own."""
    apart = dict(bundles)
    for name in apart.keys() & {MODEL, TEACHER}:
        apart[name], apart[name + FROZEN_SUFFIX] = _last_split(apart[name])
    return apart


def to_arrays(bundles: Mapping[str, Bundle]) -> ArrayRecord:
    """Pack each bundle as one array of bytes, since Flower sends arrays one by one and refuses bfloat16."""
    arrays = {name: Array("uint8", (len(each.data),), "safetensors", each.data) for name, each in bundles.items()}
    return ArrayRecord(arrays)


def from_arrays(arrays: ArrayRecord) -> dict[str, Bundle]:
    return {name: Bundle(array.data) for name, array in arrays.items()}


def encode(payload: Payload, envelope: Mapping[str, Any]) -> RecordDict:
    """Wrap a method's payload and the framework's envelope (site, task, settings) as message content."""
    header = ConfigRecord({"envelope": json.dumps(envelope), "values": json.dumps(payload.values)})
    return RecordDict({"header": header, "bundles": to_arrays(payload.bundles)})


def decode(content: RecordDict) -> tuple[Payload, dict[str, Any]]:
    """Return the payload and the envelope that ``encode`` wrapped."""
    header = content.config_records["header"]
    payload = Payload(json.loads(str(header["values"])), from_arrays(content.array_records["bundles"]))
    return payload, json.loads(str(header["envelope"]))


def size_of(content: RecordDict) -> int:
    """Return the size of a message's content in bytes."""
    return sum(record.count_bytes() for record in content.values())


def under(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    """Return the tensors whose names start with ``prefix``, with the prefix removed."""
    return {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}


def prefixed(prefix: str, tensors: Mapping[str, Tensor]) -> Tensors:
    """Return copies of the tensors on the CPU, with ``prefix`` before their names."""
    from can_flower.training.transfers import on_host

    return {prefix + name: tensor.detach().clone() for name, tensor in on_host(tensors).items()}
