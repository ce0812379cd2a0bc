"""model.safetensors: a model's weights, its description and a checksum of both."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load, save

from can_flower.errors import InputError
from can_flower.hosting.kit import SETTINGS
from can_flower.messages import Bundle, Tensors
from can_flower.storage import frozen
from can_flower.storage.files import BundleStore, blank_checksum, require_intact, with_checksum

OBJECTS = "objects"
"""The folder of a run's bundles."""
FORMAT = 1
BY_CLASS = ("head.", "variation.means")
"""The tensors with a row for each class."""


def model_bytes(description: dict[str, Any], weights: Tensors) -> bytes:
    """Encode a model file. The description is one key of the metadata, since several have no fixed order."""
    description = blank_checksum({"format": FORMAT} | description)
    return with_checksum(save(weights, metadata={"can_flower": json.dumps(description)}))


def read_model(path: Path) -> tuple[dict[str, Any], Tensors]:
    """Return a model file's description and weights. One in a run's tasks/N/ has its frozen backbone from that run."""
    description, weights = read_as_stored(path)
    if not frozen.has_reference(weights):
        return description, weights
    if not (objects := path.resolve().parent.parent.parent / OBJECTS).is_dir():
        raise InputError(f"{path} lacks its frozen backbone, which its run stores once. Open it in that run's tasks/.")
    return description, frozen.whole(weights, BundleStore(objects))


def read_as_stored(path: Path) -> tuple[dict[str, Any], Tensors]:
    """Return what the file itself holds. It is read once, so a run may replace it meanwhile."""
    if not path.is_file():
        in_a_kit = "`join` receives it when a run has finished"
        origin = in_a_kit if path.with_name(SETTINGS).exists() else "A run writes it when its first task is finished"
        raise InputError(f"There is no {path}. {origin}.")
    return parse_model(path.read_bytes(), path)


def parse_model(data: bytes, path: Path | str) -> tuple[dict[str, Any], Tensors]:
    """Return a model file's description and weights, or raise ``InputError``, which names it as ``path``."""
    try:
        description, weights = _parse(data)
        require_intact(data, description, path)
        if description["format"] > FORMAT:
            raise InputError(f"{path} has format {description['format']}. Upgrade can-flower to open it.")
    except (SafetensorError, AttributeError, KeyError, TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged, or is not a can-flower model: {error}") from None
    return description, weights


def without_classes(model: bytes, names: Collection[str]) -> bytes:
    """Return the model file without these classes, and without their rows of the head."""
    description, weights = _parse(model)
    labels = [label for label, name in enumerate(description["classes"]) if name not in names]
    head = {name: rows[labels] for name, rows in weights.items() if name.startswith(BY_CLASS)}
    return model_bytes(description | {"classes": [description["classes"][label] for label in labels]}, weights | head)


def without_backbone(model: bytes, backbone: Bundle) -> bytes:
    """Return the model file with a reference in place of this backbone, if it has that one."""
    description, weights = _parse(model)
    return model_bytes(description, frozen.with_reference(weights, backbone))


def _parse(model: bytes) -> tuple[dict[str, Any], Tensors]:
    weights = load(model)
    header = json.loads(model[8 : 8 + int.from_bytes(model[:8], "little")])
    return json.loads(header["__metadata__"]["can_flower"]), weights
