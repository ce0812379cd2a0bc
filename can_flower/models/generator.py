"""The image generators of the methods that replay synthetic images."""

import math
from itertools import pairwise
from typing import Annotated, cast

from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrizations import spectral_norm

from can_flower.config import Section

CODE_LENGTH = 256


class GeneratorSettings(Section):
    """A generator's size, and that of its batches."""

    width: Annotated[int, Field(ge=2)] = 128
    """Channels of the generator."""
    doublings: Annotated[int, Field(ge=1, le=6)] = 2
    """How often the generator doubles the side: 2 in CAN's Table 4, and 4 in its Table 5."""
    batch_size: Annotated[int, Field(ge=2)] = 256
    """Images in each batch of synthesis. A kept round adds one batch to the pool, which for CAN should be at least
    twice the buffer."""


def doubled_and_convolved(maps: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A padded 3×3 convolution of maps whose pixels are repeated 2×2, in 4/9 of the products.

    Taps that would meet copies of one pixel are added up beforehand, which gives a transposed 4×4 convolution.
    """
    kernel = functional.avg_pool2d(weight.flip(2, 3), 2, stride=1, padding=1, divisor_override=1)
    return functional.conv_transpose2d(maps, kernel.transpose(0, 1), bias, stride=2, padding=1)


class Upsampler(nn.Module):
    """Base of the generators: it projects codes to small maps, and doubles their side until they cover the image."""

    project: nn.Module
    decode: nn.Sequential

    def __init__(self, image_size: int, shape: GeneratorSettings) -> None:
        super().__init__()
        side = math.ceil(image_size / 2**shape.doublings)
        full = shape.doublings // 2  # So many doublings keep the full width.
        self.image_size = image_size
        self.start = (side, side, shape.width)
        self.widths = [shape.width] * (1 + full) + [shape.width // 2] * (shape.doublings - full)

    def forward(self, codes: Tensor) -> Tensor:
        maps = self.decoded(self.project(codes).view(-1, *self.start).permute(0, 3, 1, 2))
        return maps[:, :, : self.image_size, : self.image_size]

    def decoded(self, maps: Tensor) -> Tensor:
        """Compute ``decode(maps)`` faster, by fusing each doubling with the convolution after it."""
        layers = iter(self.decode)
        for layer in layers:
            if isinstance(layer, nn.Upsample):
                convolution = cast(nn.Conv2d, next(layers))
                maps = doubled_and_convolved(maps, convolution.weight, convolution.bias)
            else:
                maps = layer(maps)
        return maps


class Generator(Upsampler):
    """CAN's generator, from codes to model input (Eq. 1). Table 4 has width 128 and 2 doublings, Table 5 has 4."""

    def __init__(self, image_size: int, shape: GeneratorSettings) -> None:
        super().__init__(image_size, shape)
        size = math.prod(self.start)
        self.project = nn.Sequential(nn.Linear(CODE_LENGTH, size), nn.BatchNorm1d(size))
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise(self.widths):
            convolution = spectral_norm(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False))
            layers += [convolution, nn.BatchNorm2d(outputs), nn.LeakyReLU(0.2, True), nn.Upsample(scale_factor=2)]
        last = spectral_norm(nn.Conv2d(self.widths[-1], 3, 3, padding=1))
        self.decode = nn.Sequential(*layers, last, nn.Sigmoid(), nn.BatchNorm2d(3))


class Decoder(Upsampler):
    """The generator of TARGET, LANDER and MFCL, from codes to three channels. Each adds its own squashing."""

    def __init__(self, size: int, shape: GeneratorSettings, length: int = CODE_LENGTH, epsilon: float = 1e-5) -> None:
        super().__init__(size, shape)
        self.project = nn.Linear(length, math.prod(self.start))
        layers: list[nn.Module] = [nn.BatchNorm2d(shape.width)]
        for inputs, outputs in pairwise(self.widths):
            layers += [nn.Upsample(scale_factor=2), nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)]
            layers += [nn.BatchNorm2d(outputs, epsilon), nn.LeakyReLU(0.2, inplace=True)]
        self.decode = nn.Sequential(*layers, nn.Conv2d(self.widths[-1], 3, 3, padding=1))
