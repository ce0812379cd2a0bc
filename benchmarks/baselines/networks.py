"""Small backbones for grey digits."""

from torch import Tensor, nn

HIDDEN_UNITS = 200
FEATURES = 64


class Grey(nn.Module):
    """Keeps the first of three equal channels."""

    def forward(self, images: Tensor) -> Tensor:
        return images[:, :1]


def perceptron(image_size: int) -> nn.Module:
    """Two hidden layers. They have no biases, which FOT could not protect."""
    widths = (image_size**2, HIDDEN_UNITS)
    hidden = [nn.Sequential(nn.Linear(inputs, HIDDEN_UNITS, bias=False), nn.ReLU()) for inputs in widths]
    return nn.Sequential(Grey(), nn.Flatten(), *hidden)


def convolutional(image_size: int) -> nn.Module:
    """Two convolutions and a linear layer. It has no BatchNorm, whose statistics FedCIL and AF-FCL never average."""
    layers = [nn.Sequential(nn.Conv2d(*channels, 4, 2, 1), nn.LeakyReLU(0.2)) for channels in ((3, 16), (16, 32))]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * (image_size // 4) ** 2, FEATURES))
