"""A trained model as one file, with all that is needed to classify pictures."""

import os
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Self

import numpy as np
import torch
from PIL import Image
from pydantic import ValidationError
from torch import Tensor, nn

from can_flower.config import Preprocessing, Settings, is_own_backbone
from can_flower.data.images import INFERENCE_PIXELS, normalisation
from can_flower.data.pictures import read_picture, resize, to_pixels
from can_flower.errors import InputError
from can_flower.evaluation import drift
from can_flower.models.backbones import input_side
from can_flower.models.classifier import Classifier
from can_flower.models.committee import assemble
from can_flower.storage.edition import MODEL_FILE
from can_flower.storage.model_file import model_bytes, read_model
from can_flower.training.compute import choose_device

BATCH_SIZE = 64

Pictures = Iterable[str | PathLike[str] | Image.Image | np.ndarray]
Ranked = list[tuple[str, float]]


class Predictor(nn.Module):
    """Maps 8-bit RGB images of any one size, images × height × width × 3, to class probabilities."""

    scale: Tensor
    offset: Tensor

    def __init__(self, model: Classifier, classes: list[str], preprocessing: Preprocessing) -> None:
        super().__init__()
        self.model = model
        self.classes = classes
        self.image_size = preprocessing.image_size
        self.bits = preprocessing.bits
        for name, value in zip(("scale", "offset"), normalisation(preprocessing), strict=True):
            self.register_buffer(name, value)

    @classmethod
    def load(cls, directory: str | PathLike[str], device: str = "cpu", backbone: str | None = None) -> Self:
        """Open the model file in a run directory."""
        path = Path(directory).expanduser() / MODEL_FILE
        description, weights = read_model(path)
        try:
            settings = with_named_backbone(Settings.pick(description), backbone, path)
        except ValidationError as error:
            raise InputError(f"{path} is damaged: {error.errors()[0]['msg']}") from None
        model = assemble(settings, description, weights)
        return cls(model, description["classes"], settings.data).to(choose_device(device)[0]).eval()

    def forward(self, pixels: Tensor) -> Tensor:
        return self.model.probabilities(self.model.head(self._features(self._resized(pixels))))

    def answers(self, pixels: Tensor) -> tuple[Tensor, Tensor]:
        """Return probabilities and novelty for images that have the model's size, as floats from 0 to 255."""
        return self._answers(self._features(pixels))

    @property
    def threshold(self) -> float:
        """The novelty above which a picture counts as unknown."""
        if self.model.calibration is None:
            raise InputError(
                "This model has no threshold for unknown pictures, since too few images were kept back to find one. "
                "Train or extend it with more images, or with data.calibration=0.2."
            )
        return self.model.calibration.threshold

    def predict(self, images: Pictures) -> list[tuple[str, float]]:
        """Return the likeliest class and its probability for each file, Pillow image or 8-bit array."""
        return [ranked[0] for ranked in self.top(images, 1)]

    def top(self, images: Pictures, k: int) -> list[Ranked]:
        """Return each image's k likeliest classes with their probabilities, or all classes if there are fewer."""
        return [ranked for ranked, _ in self.examine(images, k)]

    def novelty(self, images: Pictures) -> list[float]:
        """Return each image's novelty, from 0 to 2. It is higher the less the image is like any class."""
        return [novelty for _, novelty in self.examine(images, 1)]

    def unknown(self, images: Pictures) -> list[bool]:
        """Return whether each image is unlike every class. About 5% of pictures of known classes are too."""
        threshold = self.threshold
        return [novelty > threshold for novelty in self.novelty(images)]

    def drift(self, images: Pictures) -> str | None:
        """Say how a batch of 20 or more pictures is unlike those that the model knows, or return ``None``."""
        return self.drift_of(self.features(images))

    def examine(self, images: Pictures, k: int) -> list[tuple[Ranked, float]]:
        """Return each image's k likeliest classes and its novelty, in one pass."""
        if k < 1:
            raise InputError(f"The number of likeliest classes must be at least 1, not {k}.")
        return self.judge(self.features(images), k)

    @property
    def batch_size(self) -> int:
        """How many images go through the network at once."""
        most = INFERENCE_PIXELS["cuda" if self.scale.is_cuda else "cpu"] // max(1, input_side(self.model)) ** 2
        return min(BATCH_SIZE, most)

    @torch.no_grad()
    def features(self, images: Pictures) -> Tensor:
        """Return what the head sees of each image."""
        pixels = [self._pixels(image) for image in ([images] if isinstance(images, str | PathLike) else images)]
        size = self.batch_size
        batches = (torch.from_numpy(np.stack(pixels[start : start + size])) for start in range(0, len(pixels), size))
        rows = [self._features(self._resized(batch)) for batch in batches]
        return torch.cat(rows) if rows else self.scale.new_empty(0, self.model.width)

    @torch.no_grad()
    def judge(self, features: Tensor, k: int) -> list[tuple[Ranked, float]]:
        """Return the k likeliest classes and the novelty for each row of features."""
        probabilities, novelty = self._answers(features)
        best, labels = (each[:, :k].tolist() for each in probabilities.sort(descending=True, stable=True))
        names = ([self.classes[label] for label in own] for own in labels)
        ranked = (list(zip(own_names, own_best, strict=True)) for own_names, own_best in zip(names, best, strict=True))
        return list(zip(ranked, novelty.tolist(), strict=True))

    @torch.no_grad()
    def drift_of(self, features: Tensor) -> str | None:
        """Do what ``drift`` does, given the features of the batch or of a sample of it."""
        if len(features) < drift.FEWEST_PICTURES:
            return None
        features = features[:: drift.sample_step(len(features))]
        probabilities, novelty = self._answers(features)
        labels, calibration, variation = probabilities.argmax(1), self.model.calibration, self.model.variation
        unknown = (novelty > calibration.threshold).float().mean().item() if calibration else None
        is_shifted = variation is not None and drift.is_shifted(variation.unexplained(features, labels), labels)
        return drift.warning(unknown, is_shifted)

    def _answers(self, features: Tensor) -> tuple[Tensor, Tensor]:
        return self.model.probabilities(self.model.head(features)), self.model.head.novelty(features)

    def _features(self, pixels: Tensor) -> Tensor:
        return self.model.backbone((pixels * self.scale + self.offset).permute(0, 3, 1, 2))

    def _resized(self, pixels: Tensor) -> Tensor:
        if pixels.dtype != torch.uint8 or pixels.ndim != 4 or pixels.shape[3] != 3:
            raise ValueError(f"Expected uint8 images × height × width × 3, got {pixels.dtype} {pixels.shape}.")
        return resize(pixels.cpu(), self.image_size).to(self.scale)

    def _pixels(self, image: str | PathLike[str] | Image.Image | np.ndarray) -> np.ndarray:
        if isinstance(image, np.ndarray):
            image = Image.fromarray(image)
        if isinstance(image, Image.Image):
            return to_pixels(image, self.image_size, self.bits)
        return read_picture(Path(image).expanduser(), self.image_size, self.bits)


def serialise(model: Classifier, classes: list[str], settings: Settings) -> bytes:
    """Encode a model, its classes and its preprocessing as a model file."""
    network = settings.model.model_dump(mode="json", exclude={"weights"})
    if is_own_backbone(settings.model.name):  # The file is for handing on, so it tells none of this host's folders.
        network["name"] = Path(settings.model.name).name
    description = {
        "classes": classes,
        **model.blueprint,
        "model": {key: value for key, value in network.items() if value or key not in ("interpolation", "published")},
        "data": Preprocessing.pick(dict(settings.data)).model_dump(exclude_none=True),
    }
    return model_bytes(description, model.pack().tensors())


def with_named_backbone(stored: Settings, backbone: str | None, path: Path) -> Settings:
    """Return stored settings with the backbone's code that the caller names.

    Only the caller may name code to run. The name in the file serves as a hint, and is never imported.
    """
    name = stored.model.name
    if not is_own_backbone(name):
        if backbone is not None:
            raise InputError(f"{path} needs no backbone to be named: its own is {name}.")
        return stored
    if not (backbone and is_own_backbone(backbone)):
        raise InputError(
            f"The backbone of {path} is code, {name}, which runs only if you name it. "
            "Add --backbone FILE.py:FUNCTION, or in Python backbone='FILE.py:FUNCTION'."
        )
    file, _, function = backbone.rpartition(":")
    name = f"{Path(os.path.expanduser(file)).absolute()}:{function}"  # noqa: PTH111
    return stored.model_copy(update={"model": stored.model.model_copy(update={"name": name})})
