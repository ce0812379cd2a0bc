"""Networks that turn images into one feature vector each."""

import math
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from can_flower.errors import InputError


def convolution(inputs: int, outputs: int, stride: int = 1, kernel: int = 3) -> nn.Sequential:
    """A convolution and its BatchNorm, side by side so that ``freeze`` can fold them."""
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


def global_average_pool(maps: Tensor) -> Tensor:
    """Return each channel's mean. Averaging this view keeps the gradient channels-last, for the layer below."""
    return maps.permute(0, 2, 3, 1).mean((1, 2))


class Backbone(nn.Module):
    """A network that gives ``width`` features for each image."""

    width: int
    size = 0
    """The side to which it scales its input, if it does."""

    def stage_maps(self, images: Tensor) -> list[Tensor]:
        """The feature maps at the end of each stage."""
        raise NotImplementedError

    def stage_widths(self) -> list[int]:
        """The number of channels at the end of each stage."""
        raise NotImplementedError

    def layer_features(self, images: Tensor) -> list[Tensor]:
        """Features from several layers, each images × features. The first are what ``forward`` gives."""
        raise NotImplementedError

    def layer_widths(self) -> list[int]:
        """The number of features in each of those."""
        raise InputError("method.descriptor=layers is for a pretrained transformer. Set method.descriptor=stages.")


def input_side(network: nn.Module) -> int:
    """The largest side to which a part of the network scales images, or 0."""
    return max((part.size for part in network.modules() if isinstance(part, Backbone)), default=0)


class Staged(Backbone):
    """Stages of convolutions with these numbers of channels, and global average pooling."""

    def __init__(self, stages: list[nn.Module], widths: list[int]) -> None:
        super().__init__()
        self.stages = nn.Sequential(*stages)
        self.widths = widths
        self.width = widths[-1]

    def forward(self, images: Tensor) -> Tensor:
        return global_average_pool(self.stages(images))

    def stage_maps(self, images: Tensor) -> list[Tensor]:
        return list(accumulate(self.stages, lambda maps, stage: stage(maps), initial=images))[1:]

    def stage_widths(self) -> list[int]:
        return self.widths


class BasicBlock(nn.Module):
    """ResNet's residual block of two convolutions."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.first = convolution(inputs, outputs, stride)
        self.second = convolution(outputs, outputs)
        self.shortcut = convolution(inputs, outputs, stride, kernel=1) if stride > 1 else nn.Identity()

    def forward(self, maps: Tensor) -> Tensor:
        return (self.second(self.first(maps).relu_()) + self.shortcut(maps)).relu_()


def small_cnn() -> Staged:
    """Four convolutions, for tests and the demo."""
    shapes = [(3, 16, 1), (16, 32, 2), (32, 64, 2), (64, 128, 1)]
    stages: list[nn.Module] = [convolution(*shape).append(nn.ReLU(inplace=True)) for shape in shapes]
    return Staged(stages, [16, 32, 64, 128])


def six_layer_cnn() -> Staged:
    """Six convolutions, for 32×32 on a CPU. The first halves the side, since large maps cost most there."""
    shapes = [[(3, 32, 2), (32, 32, 1)], [(32, 64, 2), (64, 64, 1)], [(64, 128, 2)], [(128, 256, 1)]]
    stages: list[nn.Module] = [
        nn.Sequential(*(convolution(*shape).append(nn.ReLU(inplace=True)) for shape in stage)) for stage in shapes
    ]
    return Staged(stages, [32, 64, 128, 256])


class Residual(nn.Sequential):
    """Layers whose output is added to their input."""

    def forward(self, maps: Tensor) -> Tensor:
        return maps + super().forward(maps)


def resnet7() -> Staged:
    """Six convolutions, for 32×32 on a CPU. The last only widens the features, which later classes gain from."""

    def stage(inputs: int, outputs: int) -> nn.Module:
        pooled, kept = convolution(inputs, outputs).insert(1, nn.MaxPool2d(2)), convolution(outputs, outputs)
        return nn.Sequential(pooled.append(nn.ReLU(inplace=True)), Residual(*kept, nn.ReLU(inplace=True)))

    stem = nn.Sequential(nn.Conv2d(3, 48, 4, 2, 1, bias=False), nn.BatchNorm2d(48), nn.ReLU(inplace=True))
    widened = convolution(192, 768, kernel=1).append(nn.ReLU(inplace=True))
    return Staged([stem, stage(48, 96), stage(96, 192), widened], [48, 96, 192, 768])


def resnet18(*, large_stem: bool = False) -> Staged:
    """ResNet-18: for small images with a 3×3 stem, or with a 7×7 stem and a max-pool that quarter the side."""
    stem = (convolution(3, 64, 2, kernel=7) if large_stem else convolution(3, 64)).append(nn.ReLU(inplace=True))
    if large_stem:
        stem.append(nn.MaxPool2d(3, 2, 1))
    stages: list[nn.Module] = [nn.Sequential(stem, BasicBlock(64, 64, 1), BasicBlock(64, 64, 1))]
    for width in (128, 256, 512):
        stages.append(nn.Sequential(BasicBlock(width // 2, width, 2), BasicBlock(width, width, 1)))
    network = Staged(stages, [64, 128, 256, 512])
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
    return network


class AcganBody(Staged):
    """The discriminator of FedCIL's ACGAN, below its two heads. Its features are the last maps, flattened."""

    def __init__(self, image_size: int) -> None:
        widths = [16, 32, 64, 128, 256, 512]
        stages: list[nn.Module] = []
        for index, shape in enumerate(pairwise([3, *widths])):
            layers = convolution(*shape, stride=2 - index % 2)[: 2 if index else 1]
            stages.append(nn.Sequential(*layers.children(), nn.LeakyReLU(0.2), nn.Dropout(0.5)))
        super().__init__(stages, widths)
        self.width = widths[-1] * math.ceil(image_size / 8) ** 2

    def forward(self, images: Tensor) -> Tensor:
        return self.stages(images).flatten(1)


class Deepened(Backbone):
    """A backbone, ``lower``, followed by hidden linear layers of its own width, ``upper``."""

    def __init__(self, lower: Backbone, layers: int) -> None:
        super().__init__()
        self.lower = lower
        self.width = lower.width
        self.upper = nn.Sequential()
        for _ in range(layers):
            self.upper.append(nn.Linear(self.width, self.width)).append(nn.LeakyReLU())

    def forward(self, images: Tensor) -> Tensor:
        return self.upper(self.lower(images))

    def stage_maps(self, images: Tensor) -> list[Tensor]:
        return self.lower.stage_maps(images)

    def stage_widths(self) -> list[int]:
        return self.lower.stage_widths()

    def layer_features(self, images: Tensor) -> list[Tensor]:
        pooled, *others = self.lower.layer_features(images)
        return [self.upper(pooled), *others]

    def layer_widths(self) -> list[int]:
        return self.lower.layer_widths()


class Joined(Backbone):
    """Several networks side by side. Their features are joined."""

    def __init__(self, members: list[Backbone]) -> None:
        super().__init__()
        self.members: Any = nn.ModuleList(members)
        self.width = sum(member.width for member in members)

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([member(images) for member in self.members], dim=1)

    def stage_maps(self, images: Tensor) -> list[Tensor]:
        return [maps for member in self.members for maps in member.stage_maps(images)]

    def stage_widths(self) -> list[int]:
        return [width for member in self.members for width in member.stage_widths()]

    def layer_features(self, images: Tensor) -> list[Tensor]:
        each = [member.layer_features(images) for member in self.members]
        pooled = torch.cat([features[0] for features in each], dim=1)
        return [pooled, *(layer for features in each for layer in features[1:])]

    def layer_widths(self) -> list[int]:
        return [self.width, *(width for member in self.members for width in member.layer_widths()[1:])]


FROM_SCRATCH: dict[str, Callable[[int], Backbone]] = {
    "cnn": lambda _: small_cnn(),
    "cnn6": lambda _: six_layer_cnn(),
    "resnet7": lambda _: resnet7(),
    "resnet18": lambda _: resnet18(),
    "resnet18-imagenet": lambda _: resnet18(large_stem=True),
    "acgan": AcganBody,
}
"""The backbones that start untrained, by ``model.name``. Each is built from the side of its images."""
