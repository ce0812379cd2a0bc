"""The feature extractor of the Gaussian head."""

import copy
import math
from collections.abc import Callable
from typing import Annotated, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from can_flower.config import Fixed, Section
from can_flower.models.backbones import Backbone, global_average_pool
from can_flower.models.patches import Patches

DescriptorKind = Literal["features", "stages", "layers"]


class DescriptorOptions(Section):
    """Which features the Gaussian head sees."""

    descriptor: Fixed[DescriptorKind] = "features"
    """What the Gaussian head sees: the pooled ``features``, the means of all ``stages``, or a transformer's tokens
    after three ``layers``. On ``hf/`` networks and your own, the default is ``features``. The presets ``dinov2`` and
    ``accurate`` take ``layers``, unless the run is private or has another network."""
    mirror: Fixed[bool] = False
    """The Gaussian head averages over an image and its mirror, if ``data.augmentation.flip`` is on."""
    random_features: Fixed[Annotated[int, Field(ge=0, le=8192)]] = 0
    """The Gaussian head sees so many random ReLU projections of the features, up to 8192."""
    patches: Fixed[bool] = False
    """The Gaussian head also sees 2,048 features of patch filters."""
    unit_length: Fixed[bool] = False
    """The Gaussian head scales each image's features to length 1. ``privacy.epsilon`` switches it on."""


def regions(maps: Tensor) -> list[Tensor]:
    """Return the means of the maps' upper half, lower half and centre. A mirror swaps none of them."""
    side = maps.shape[2]
    half = (side + 1) // 2
    centre = slice(side // 4, side - side // 4)
    return [
        global_average_pool(maps[:, :, :half]),
        global_average_pool(maps[:, :, -half:]),
        global_average_pool(maps[:, :, centre, centre]),
    ]


def described_width(backbone: Backbone, kind: DescriptorKind) -> int:
    """Return the number of features of this kind. Raise ``InputError`` if the backbone has none."""
    if kind == "stages":
        return 3 * sum(backbone.stage_widths())
    return sum(backbone.layer_widths()) if kind == "layers" else backbone.width


class Descriptor(nn.Module):
    """Extracts a backbone's features, and enriches them in the ways that the options name. None needs training."""

    projection: Tensor | None

    def __init__(self, backbone: Backbone, options: DescriptorOptions, image_size: int) -> None:
        super().__init__()
        self.backbone, self.options = backbone, options
        width = described_width(backbone, options.descriptor)
        projection = None
        if options.random_features:
            # NumPy never changes this generator, so every host in every year draws the same signs.
            signs = np.random.RandomState(0).randint(2, size=(width, options.random_features), dtype=np.int8)
            projection = (2 * torch.from_numpy(signs).float() - 1) / math.sqrt(width)
        self.register_buffer("projection", projection, persistent=False)
        self.patches = Patches("patches-small", image_size) if options.patches else None
        self.width = (options.random_features or width) + (self.patches.width if self.patches else 0)

    @property
    def novelty_width(self) -> int:
        """How many of the first features tell whether an image is new. Lower layers are alike for all images."""
        return self.backbone.width if self.options.descriptor == "layers" and self.projection is None else self.width

    def forward(self, images: Tensor) -> Tensor:
        features = self._mirrored(self._features, images)
        if self.projection is not None:
            features = (features @ self.projection).relu()
        if self.patches:
            features = torch.cat([features, self._mirrored(self.patches, images)], dim=1)
        return nn.functional.normalize(features) if self.options.unit_length else features

    def _mirrored(self, extract: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        return (extract(images) + extract(images.flip(3))) / 2 if self.options.mirror else extract(images)

    def _features(self, images: Tensor) -> Tensor:
        if self.options.descriptor == "features":
            return self.backbone(images)
        if self.options.descriptor == "layers":
            return torch.cat(self.backbone.layer_features(images), dim=1)
        return torch.cat([mean for maps in self.backbone.stage_maps(images) for mean in regions(maps)], dim=1)


@torch.no_grad()
def is_sparse(network: nn.Module, side: int, device: torch.device) -> bool:
    """Return whether any feature is exactly zero for a black, a white or a noisy image, as after a ReLU."""
    noise = torch.randn(3, side, side, generator=torch.Generator().manual_seed(0))
    images = torch.stack([noise, torch.full_like(noise, -2), torch.full_like(noise, 2)])
    return bool((copy.deepcopy(network).eval()(images.to(device)) == 0).any())
