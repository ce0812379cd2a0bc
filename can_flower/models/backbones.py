"""Networks that turn images into one feature vector each."""

from torch import Tensor, nn

from can_flower.config import ModelSettings


def convolution(inputs: int, outputs: int, stride: int = 1, kernel: int = 3) -> nn.Sequential:
    """A convolution and its BatchNorm, side by side so that ``freeze`` can fold them."""
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Pool(nn.Module):
    def forward(self, maps: Tensor) -> Tensor:
        # Averaging this view keeps the gradient channels-last, as the layer below wants it.
        return maps.permute(0, 2, 3, 1).mean((1, 2))


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first = convolution(inputs, outputs, stride)
        self.second = convolution(outputs, outputs)
        self.shortcut = convolution(inputs, outputs, stride, kernel=1) if stride > 1 else nn.Identity()

    def forward(self, maps: Tensor) -> Tensor:
        return (self.second(self.first(maps).relu_()) + self.shortcut(maps)).relu_()


def small_cnn() -> nn.Module:
    layers: list[nn.Module] = []
    for inputs, outputs, stride in [(3, 16, 1), (16, 32, 2), (32, 64, 2), (64, 128, 1)]:
        layers += [convolution(inputs, outputs, stride), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers, Pool())


def resnet18() -> nn.Module:
    """ResNet-18 for small images: a 3×3 stem and no max-pool."""
    layers: list[nn.Module] = [convolution(3, 64), nn.ReLU(inplace=True)]
    for inputs, outputs, stride in [(64, 64, 1), (64, 128, 2), (128, 256, 2), (256, 512, 2)]:
        layers += [BasicBlock(inputs, outputs, stride), BasicBlock(outputs, outputs, 1)]
    network = nn.Sequential(*layers, Pool())
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
    return network


def build_backbone(settings: ModelSettings) -> tuple[nn.Module, int]:
    """A backbone with random weights, and the length of its features."""
    return (small_cnn(), 128) if settings.name == "cnn" else (resnet18(), 512)
