"""What the preset ``dinov2`` would gain if the first task tuned a small part of its network. See docs/results.md.

python -m benchmarks.adapting SOURCE [--first 0.25 1] [--most TRAIN TEST] [--epochs 4]

SOURCE has train/CLASS/ and test/CLASS/, or is an .npz. The tuning has all pictures in one place: its best case.
"""

import argparse
import copy
from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.features import Source, model_input, preset_settings
from can_flower.head import gaussian, shrinkage
from can_flower.models.classifier import Classifier, with_published
from can_flower.models.tokens import token_features
from can_flower.training.compute import Compute

FROZEN_LAYERS = 4
"""The tokens after these are computed once."""
BATCH_SIZE, BOTTLENECK, LOGIT_SCALE = 16, 32, 16


class Adapted(nn.Module):
    """A layer's MLP with a narrow one beside it, which starts at zero (AdaptFormer, arXiv 2205.13535)."""

    def __init__(self, mlp: nn.Module, width: int) -> None:
        super().__init__()
        self.mlp, self.down, self.up = mlp, nn.Linear(width, BOTTLENECK), nn.Linear(BOTTLENECK, width, bias=False)
        nn.init.zeros_(self.up.weight)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.mlp(tokens) + 0.1 * self.up(self.down(tokens).relu())


def with_adapters(network: Any) -> None:
    for layer in network.encoder.layer[FROZEN_LAYERS:]:
        layer.mlp = Adapted(layer.mlp, network.config.hidden_size)


def with_free_norms(network: Any) -> None:
    for layer in network.encoder.layer[FROZEN_LAYERS:]:
        layer.norm1.requires_grad_(True)
        layer.norm2.requires_grad_(True)


TUNINGS: dict[str, Callable[[Any], None]] = {"adapters": with_adapters, "LayerNorms": with_free_norms}


@torch.autocast("cpu", torch.bfloat16)
def lower_half(network: Any, images: Tensor) -> Tensor:
    tokens = network.embeddings(images)
    for layer in network.encoder.layer[:FROZEN_LAYERS]:
        tokens = layer(tokens)
    return tokens.half()


def upper_half(network: Any, tokens: Tensor) -> list[Tensor]:
    """Return the parts of the descriptor ``layers``."""
    layers = [tokens.float()]
    with torch.autocast("cpu", torch.bfloat16):
        for layer in network.encoder.layer[FROZEN_LAYERS:]:
            layers.append(layer(layers[-1]))
    pooled = network.layernorm(layers[-1][:, 0])
    return token_features(pooled, layers[::FROZEN_LAYERS], round((tokens.shape[1] - 1) ** 0.5))


@torch.no_grad()
def features_of(network: Any, tokens: Tensor) -> Tensor:
    return torch.cat([torch.cat(upper_half(network, batch), dim=1) for batch in tokens.split(BATCH_SIZE)])


def class_means(features: Tensor, labels: Tensor) -> Tensor:
    members = functional.one_hot(labels).to(features)
    return members.T @ features / members.sum(0)[:, None]


def tune(network: Any, tokens: Tensor, labels: Tensor, means: Tensor, epochs: int) -> None:
    """Train the free weights under a cosine classifier that starts at the class means."""
    centre = means.mean(0)
    classes = nn.Parameter(functional.normalize(means - centre))
    optimiser = torch.optim.Adam([classes, *(each for each in network.parameters() if each.requires_grad)])
    batches = [rows for _ in range(epochs) for rows in torch.randperm(len(labels)).split(BATCH_SIZE)]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 0.001, len(batches), pct_start=0.1)
    for rows in batches:
        pooled = upper_half(network, tokens[rows])[0]
        cosines = functional.normalize(pooled - centre) @ functional.normalize(classes).T
        functional.cross_entropy(LOGIT_SCALE * cosines, labels[rows]).backward()
        optimiser.step()
        optimiser.zero_grad()
        schedule.step()


def right_answers(features: Tensor, labels: Tensor, training: Tensor) -> Tensor:
    """Solve the preset's head on the training pictures, and return which of the others it gets right."""
    own, own_labels = features[training].double(), labels[training]
    means = class_means(own, own_labels)
    offsets = own - means[own_labels]
    gaussians = gaussian.Gaussians(own_labels.bincount().double(), means, offsets.T @ offsets)
    weight, bias = gaussian.discriminant(gaussians, shrinkage=shrinkage.USUAL, cosine=True, standardised=True)
    return (features[~training].double() @ weight.T + bias).argmax(1) == labels[~training]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("--first", nargs="+", type=float, default=[0.25], help="the first task's share of the classes")
    parser.add_argument("--most", nargs=2, type=int, default=[100, 20], help="training and test pictures of a class")
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--only", nargs="+", choices=TUNINGS, default=list(TUNINGS))
    arguments = parser.parse_args()
    source = Source.read(arguments.source).first(*arguments.most)
    settings = preset_settings("dinov2", source.sizes)
    Compute.choose(settings.training.model_copy(update={"threads": 1})).activate()
    backbone = cast(Any, Classifier.initial(with_published(settings)).backbone).eval().requires_grad_(False)
    lower = (lower_half(backbone.network, backbone.convert(images)) for images in model_input(source, settings))
    tokens, training = torch.cat(list(lower)), torch.from_numpy(source.parts == "train")
    names, numbers = np.unique(source.classes, return_inverse=True)
    labels = torch.from_numpy(np.random.RandomState(0).permutation(len(names))[numbers])
    features = features_of(backbone.network, tokens)
    frozen = right_answers(features, labels, training).double()
    print(f"Frozen: {100 * frozen.mean():.1f}% of {len(frozen):,} pictures", flush=True)
    for share, name in product(arguments.first, arguments.only):
        torch.manual_seed(0)
        network, first = copy.deepcopy(backbone.network), training & (labels < share * len(names))
        TUNINGS[name](network)
        means = class_means(features[first, : backbone.width], labels[first])
        tune(network, tokens[first], labels[first], means, arguments.epochs)
        gains = 100 * (right_answers(features_of(network, tokens), labels, training).double() - frozen)
        error = gains.std() / len(gains) ** 0.5
        print(f"{name} on {int(first.sum()):,} pictures: {gains.mean():+.1f} ± {error:.1f} points", flush=True)


if __name__ == "__main__":
    main()
