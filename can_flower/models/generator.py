"""The image generators of the methods that replay synthetic images."""

import math
from itertools import pairwise
from typing import Annotated

from pydantic import Field
from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

from can_flower.config import Section

CODE_LENGTH = 256


class GeneratorSettings(Section):
    width: Annotated[int, Field(ge=2)] = 128
    doublings: Annotated[int, Field(ge=1, le=6)] = 2
    batch_size: Annotated[int, Field(ge=2)] = 256


class Upsampler(nn.Module):
    """Codes are projected to small maps, whose side is doubled until they cover the image."""

    project: nn.Module
    decode: nn.Module

    def __init__(self, image_size: int, shape: GeneratorSettings) -> None:
        super().__init__()
        side, full = math.ceil(image_size / 2**shape.doublings), shape.doublings // 2
        self.image_size, self.start = image_size, (side, side, shape.width)
        self.widths = [shape.width] * (1 + full) + [shape.width // 2] * (shape.doublings - full)

    def forward(self, codes: Tensor) -> Tensor:
        maps = self.project(codes).view(-1, *self.start).permute(0, 3, 1, 2)
        return self.decode(maps)[:, :, : self.image_size, : self.image_size]


class Generator(Upsampler):
    """CAN's: codes to normalised model input (Eq. 1). Table 4 has a width of 128 and 2 doublings, Table 5 has 4."""

    def __init__(self, image_size: int, shape: GeneratorSettings) -> None:
        super().__init__(image_size, shape)
        self.project = nn.Sequential(nn.Linear(CODE_LENGTH, size := math.prod(self.start)), nn.BatchNorm1d(size))
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise(self.widths):
            convolution = spectral_norm(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False))
            layers += [convolution, nn.BatchNorm2d(outputs), nn.LeakyReLU(0.2, True), nn.Upsample(scale_factor=2)]
        last = spectral_norm(nn.Conv2d(self.widths[-1], 3, 3, padding=1))
        self.decode = nn.Sequential(*layers, last, nn.Sigmoid(), nn.BatchNorm2d(3))


class Decoder(Upsampler):
    """What TARGET, LANDER and MFCL share: codes to three channels, before the squashing that each adds."""

    def __init__(self, size: int, shape: GeneratorSettings, length: int = CODE_LENGTH, epsilon: float = 1e-5) -> None:
        super().__init__(size, shape)
        self.project = nn.Linear(length, math.prod(self.start))
        layers: list[nn.Module] = [nn.BatchNorm2d(shape.width)]
        for inputs, outputs in pairwise(self.widths):
            layers += [nn.Upsample(scale_factor=2), nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)]
            layers += [nn.BatchNorm2d(outputs, epsilon), nn.LeakyReLU(0.2, inplace=True)]
        self.decode = nn.Sequential(*layers, nn.Conv2d(self.widths[-1], 3, 3, padding=1))
