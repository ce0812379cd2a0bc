"""The image generators of the methods that replay synthetic images."""

import math
from itertools import pairwise

from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

CODE_LENGTH = 256


def _widths(width: int, doublings: int) -> list[tuple[int, int]]:
    """Each convolution's channels in and out: the full width for the first half of them, and then half of it."""
    return list(pairwise([width, *[width] * (doublings // 2), *[width // 2] * (doublings - doublings // 2)]))


class Generator(nn.Module):
    """CAN's: codes to normalised model input (Eq. 1). Table 4 has a width of 128 and 2 doublings, Table 5 has 4."""

    def __init__(self, image_size: int, width: int, doublings: int = 2) -> None:
        super().__init__()
        self.image_size, side = image_size, math.ceil(image_size / 2**doublings)
        self.start = (side, side, width)
        self.project = nn.Sequential(
            nn.Linear(CODE_LENGTH, math.prod(self.start)), nn.BatchNorm1d(math.prod(self.start))
        )
        layers: list[nn.Module] = []
        for inputs, outputs in _widths(width, doublings):
            layers += [
                spectral_norm(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)),
                nn.BatchNorm2d(outputs),
                nn.LeakyReLU(0.2, inplace=True),
                nn.Upsample(scale_factor=2),
            ]
        last = spectral_norm(nn.Conv2d(width // 2, 3, 3, padding=1))
        self.decode = nn.Sequential(*layers, last, nn.Sigmoid(), nn.BatchNorm2d(3))

    def forward(self, codes: Tensor) -> Tensor:
        maps = self.project(codes).view(-1, *self.start).permute(0, 3, 1, 2)
        return self.decode(maps)[:, :, : self.image_size, : self.image_size]


class Decoder(nn.Module):
    """What TARGET, LANDER and MFCL share: codes to three channels, before the squashing that each adds."""

    def __init__(
        self, image_size: int, width: int, doublings: int = 2, code_length: int = CODE_LENGTH, epsilon: float = 1e-5
    ) -> None:
        super().__init__()
        self.image_size, side = image_size, math.ceil(image_size / 2**doublings)
        self.start = (side, side, width)
        self.project = nn.Linear(code_length, math.prod(self.start))
        layers: list[nn.Module] = [nn.BatchNorm2d(width)]
        for inputs, outputs in _widths(width, doublings):
            layers += [
                nn.Upsample(scale_factor=2),
                nn.Conv2d(inputs, outputs, 3, padding=1, bias=False),
                nn.BatchNorm2d(outputs, epsilon),
                nn.LeakyReLU(0.2, inplace=True),
            ]
        self.decode = nn.Sequential(*layers, nn.Conv2d(width // 2, 3, 3, padding=1))

    def forward(self, codes: Tensor) -> Tensor:
        maps = self.project(codes).view(-1, *self.start).permute(0, 3, 1, 2)
        return self.decode(maps)[:, :, : self.image_size, : self.image_size]
