"""CAN's image generator."""

import math

from torch import Tensor, nn
from torch.nn.utils.parametrizations import spectral_norm

CODE_LENGTH = 256


class Generator(nn.Module):
    """Codes to normalised model input (CAN, Eq. 1 and Table 4, where ``width`` is 128)."""

    def __init__(self, image_size: int, width: int) -> None:
        super().__init__()
        self.image_size = image_size
        self.start = (math.ceil(image_size / 4), math.ceil(image_size / 4), width)
        self.project = nn.Sequential(
            nn.Linear(CODE_LENGTH, math.prod(self.start)), nn.BatchNorm1d(math.prod(self.start))
        )
        layers: list[nn.Module] = []
        for inputs, outputs in [(width, width), (width, width // 2)]:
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
