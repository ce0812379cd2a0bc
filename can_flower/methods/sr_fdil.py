"""SR-FDIL's discriminator, which stands for the whole federation's images."""

from itertools import pairwise

from torch import nn

GAN_SIZE = 32
"""Larger images are shrunk to this for the GAN."""


def discriminator() -> nn.Sequential:
    """One logit for each image. It has no BatchNorm, so that averaging it is harmless."""
    network = nn.Sequential()
    for inputs, outputs in pairwise([3, 16, 32, 64]):
        network.append(nn.Conv2d(inputs, outputs, 4, 2, 1)).append(nn.LeakyReLU(0.2))
    return network.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 1), nn.Flatten(0)])
