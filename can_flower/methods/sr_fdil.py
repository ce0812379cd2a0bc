"""SR-FDIL's exchanges and its discriminator, which learns what the whole federation's images look like."""

from itertools import pairwise

import torch
from torch import nn

from can_flower.messages import Bundle
from can_flower.messages.exchange import Exchange, Expected, Layout, Reveals, like

GAN_SIZE = 32
"""Larger images are shrunk to this for the GAN."""


class Gan(Exchange):
    """The discriminator after some steps against the site's own generator."""

    name = "gan"
    combine = "mean"
    reveals = Reveals.WEIGHTS
    with_model = False

    discriminator: Bundle

    def layout(self) -> Layout:
        return like(self.discriminator.tensors())


class Importance(Exchange):
    """The mean over the site's images of a feature that the server chooses: its discriminator's score."""

    name = "importance"
    combine = None
    reveals = Reveals.FEATURE_SUMS
    required = False

    def layout(self) -> Layout:
        return {"score": Expected((), torch.float32, 0, 1)}


def discriminator() -> nn.Sequential:
    """Build the network that gives each image a real-or-fake logit. It has no BatchNorm, so it averages well."""
    network = nn.Sequential()
    for inputs, outputs in pairwise([3, 16, 32, 64]):
        network.append(nn.Conv2d(inputs, outputs, 4, 2, 1)).append(nn.LeakyReLU(0.2))
    return network.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 1), nn.Flatten(0)])
