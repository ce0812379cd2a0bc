"""Layers of patch filters, which are fitted from sums and never trained. See docs/methods/gaussian-head.md."""

import math
from functools import partial
from itertools import chain
from typing import NamedTuple, Self, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from can_flower.models.backbones import Backbone
from can_flower.training.compute import Compute
from can_flower.training.transfers import move

LARGEST_SIDE = 64
"""Larger images are shrunk to it."""
BRIGHTNESS_REMOVED = 0.9
FAINTEST_CONTRAST = 0.015
"""Added to a patch's mean square before it is divided by the root, so that noise on a plain ground stays faint."""
IMAGES_IN_CACHE = 16
"""So many go through the layers at once on a CPU."""


class Recipe(NamedTuple):
    """The shape and the constants of one layer."""

    kept: tuple[tuple[int, ...], ...]
    """How many filters the head sees at each frequency, down by across, of a coarse grid's cosine transform."""
    channels: int
    """How many principal components of the maps below it reads. The first layer reads the three colours."""
    kernel: int
    whitening: float
    """The power of the covariance by which patches are divided."""
    signless: bool
    """Whether a patch and its negative are alike, to k-means and to all but the first quarter of the filters."""
    threshold: float
    weight: float
    """The weight of its features in the head, against the other layer's."""
    grid: int
    """The side of the maps that the next layer reads, or 0."""

    @property
    def filters(self) -> int:
        return self.kept[0][0]


_lower = partial(Recipe, channels=3, kernel=5, whitening=0.5, signless=True, threshold=0.5, weight=1.5, grid=11)
_upper = partial(Recipe, channels=32, kernel=3, whitening=0.35, signless=False, threshold=0.25, weight=1, grid=0)
RECIPES = {
    "patches-small": (_lower(((128, 64, 32), (128, 32, 0), (64, 0, 0))), _upper(((1024, 128), (384, 64)))),
    "patches": (_lower(((384, 256, 128), (384, 192, 64), (256, 64, 0))), _upper(((4096, 1024), (2560, 768)))),
}


def windows(side: int, cells: int) -> Tensor:
    """Return a Gaussian window over ``side`` places for each cell, with a deviation of half a cell and a sum of 1."""
    places = (torch.arange(side) + 0.5) * cells / side
    return (-2 * (places - torch.arange(cells)[:, None] - 0.5).square()).softmax(1)


def cosines(cells: int) -> Tensor:
    """The orthonormal cosine transform, with a row for each frequency."""
    return functional.normalize((math.pi / cells * torch.arange(cells)[:, None] * (torch.arange(cells) + 0.5)).cos())


def rounded(tensor: Tensor) -> Tensor:
    """Round to numbers that bfloat16 holds exactly, so that sites of either precision have the same network."""
    return tensor.bfloat16().float()


def patches_of(maps: Tensor, kernel: int) -> Tensor:
    """Cut maps of images × side × side × channels into images × patches × numbers."""
    channels = maps.shape[3]
    rows = maps.flatten(2).unfold(2, kernel * channels, channels)
    return rows.unfold(1, kernel, 1).transpose(3, 4).flatten(3).flatten(1, 2)


class PatchLayer(nn.Module):
    """A layer of filters over maps of images × ``side`` × ``side`` × ``below``, or with ``below`` 0 over the images."""

    components: Tensor
    offset: Tensor
    filters: Tensor
    bias: Tensor
    to_cells: Tensor
    to_grid: Tensor

    def __init__(self, recipe: Recipe, side: int, below: int) -> None:
        super().__init__()
        self.recipe = recipe
        self.below = below
        self.side = side - recipe.kernel + 1
        self.length = recipe.kernel**2 * recipe.channels
        if below:
            self.register_buffer("components", torch.zeros(recipe.channels, below))
            self.register_buffer("offset", torch.zeros(recipe.channels))
        self.register_buffer("filters", torch.zeros(recipe.filters, self.length))
        self.register_buffer("bias", torch.zeros(recipe.filters))
        cells = windows(recipe.grid or self.side, len(recipe.kept))
        transform = cosines(len(recipe.kept))
        self.register_buffer("to_grid", rounded(windows(self.side, recipe.grid)), persistent=False)
        self.register_buffer("to_cells", rounded(torch.kron(cells, cells)), persistent=False)
        self.to_frequencies = recipe.weight * torch.kron(transform, transform)  # No buffer, so it stays float32.

    def patches(self, maps: Tensor) -> Tensor:
        """Cut images into patches normalised for brightness and contrast, or maps into patches of components."""
        if self.below:
            return patches_of(functional.linear(maps, self.components, self.offset), self.recipe.kernel)
        patches = patches_of(maps, self.recipe.kernel)
        patches = patches - BRIGHTNESS_REMOVED * patches.mean(2, keepdim=True)
        mean_squares = torch.linalg.vector_norm(patches, dim=2, keepdim=True).square() / self.length
        return patches.mul_((mean_squares + FAINTEST_CONTRAST).rsqrt()).to(self.filters.dtype)

    def responses(self, patches: Tensor, less: float = 0) -> Tensor:
        """Return the filters' responses minus ``less``. It and the bias are columns of the product, for speed."""
        columns = [self.bias, torch.full_like(self.bias, -less)] if less else [self.bias]
        filters = torch.cat([self.filters, torch.stack(columns, dim=1)], dim=1)
        return functional.pad(patches, (0, len(columns)), value=1) @ filters.T

    def forward(self, maps: Tensor) -> tuple[Tensor, Tensor]:
        """Return the maps for the next layer, and the features for the head."""
        recipe, side, width = self.recipe, self.side, self.recipe.filters
        if recipe.signless:
            active = self.responses(self.patches(maps))
            active[..., width // 4 :].abs_()
            active.sub_(recipe.threshold).relu_()
        else:
            active = self.responses(self.patches(maps), recipe.threshold).relu_()
        if recipe.grid:
            rows = self.to_grid @ active.view(-1, side, side * width)
            active = (self.to_grid @ rows.view(-1, side, width)).view(-1, recipe.grid**2, width)
            maps = active.sqrt().view(-1, recipe.grid, recipe.grid, width)
        spectrum = self.to_frequencies.to(maps.device) @ (self.to_cells @ active).float().sqrt_()
        return maps, torch.cat([spectrum[:, row, :count] for row, count in enumerate(chain(*recipe.kept)) if count], 1)


class Patches(Backbone):
    """A backbone of two layers of patch filters, whose features are concatenated. It has no parameters to train."""

    def __init__(self, name: str, image_size: int) -> None:
        super().__init__()
        self.side = min(image_size, LARGEST_SIDE)
        lower, upper = RECIPES[name]
        layers = [PatchLayer(lower, self.side, 0), PatchLayer(upper, lower.grid, lower.filters)]
        self.layers = cast(list[PatchLayer], nn.ModuleList(layers))
        self.name = name
        self.width = sum(chain(*lower.kept, *upper.kept))

    def work_on(self, compute: Compute) -> Self:
        """Move the network to the device, and cast it to the precision in use."""
        for layer in self.layers:
            layer.to_frequencies = move(layer.to_frequencies, compute.device)
        return compute.place(self).to(torch.bfloat16 if compute.bfloat16 else torch.float32)

    def maps_below(self, layer: int, images: Tensor) -> Tensor:
        """Return the maps that the layer of this index reads."""
        if images.shape[2] != self.side:
            images = functional.interpolate(images, (self.side, self.side), mode="bilinear", antialias=True)
        maps = images.permute(0, 2, 3, 1)
        return self.layers[0](maps)[0] if layer else maps

    def forward(self, images: Tensor) -> Tensor:
        if images.is_cpu and not torch.compiler.is_exporting() and len(images) > IMAGES_IN_CACHE:
            return torch.cat([self(part) for part in images.split(IMAGES_IN_CACHE)])
        maps, lower = self.layers[0](self.maps_below(0, images))
        return torch.cat([lower, self.layers[1](maps)[1]], dim=1)


FROM_PATCHES = {name: partial(Patches, name) for name in RECIPES}
