"""How good the digits are that FedCIL's global generator draws."""

import numpy as np
import torch
from sklearn.svm import SVC
from torch import Tensor
from torch.nn import functional

from benchmarks.baselines.digits import DIGITS, Mnist, Split
from can_flower.messages import COMPANION, under
from can_flower.methods.fedcil import ConditionalGenerator
from server_app.runs.directory import RunDirectory

DRAWN = 100
"""Images of each digit."""


def drawn_by(run: RunDirectory) -> Tensor:
    """Return the final generator's grey images from 0 to 1, as digits × images × side × side."""
    settings = run.manifest.settings
    generator = ConditionalGenerator(settings, settings.method["gan_width"], DIGITS)
    generator.load_state_dict(under("generator.", run.bundles()[COMPANION].tensors()))
    labels = torch.tensor([run.classes.index(str(digit)) for digit in range(DIGITS)])
    torch.manual_seed(0)
    images = generator.batch(labels.repeat_interleave(DRAWN)).images
    return ((images - generator.offset) / generator.scale / 255).mean(1).unflatten(0, (DIGITS, DRAWN))


def real_like(drawn: Tensor, split: Split, count: int) -> Tensor:
    """Return so many real images of each digit, in the form of the drawn ones."""
    images = torch.from_numpy(np.stack([split.of_digit(digit, count) for digit in range(DIGITS)])) / 255
    return functional.interpolate(images, drawn.shape[2:], mode="bilinear", antialias=True)


def nearest_distance(images: Tensor) -> float:
    """Return the mean distance from an image to the nearest other one of its digit. Collapsed modes give 0."""
    rows = images.flatten(2)
    return torch.cdist(rows, rows).topk(2, largest=False).values[..., 1].mean().item()


def quality(drawn: Tensor, mnist: Mnist) -> dict[str, float]:
    """Return the percentage that a classifier of real digits recognises, and their variety in percent of real ones'."""
    examples = real_like(drawn, mnist.train, 5 * DRAWN)
    classifier = SVC().fit(examples.flatten(2).flatten(0, 1), np.arange(DIGITS).repeat(5 * DRAWN))
    recognised = classifier.score(drawn.flatten(2).flatten(0, 1), np.arange(DIGITS).repeat(DRAWN))
    variety = nearest_distance(drawn) / nearest_distance(real_like(drawn, mnist.test, DRAWN))
    return {"recognised": 100 * recognised, "variety": 100 * variety}
