"""SR-FDIL's discriminator, which stands for the whole federation's images."""

from itertools import pairwise

import torch
from torch import nn

from can_flower.messages import Bundle
from can_flower.messages.exchange import Expected, Layout, Question, like

GAN_SIZE = 32
"""Larger images are shrunk to this for the GAN."""


class Gan(Question, name="gan", combined="mean", with_model=False):
    """The discriminator after some steps against the site's own generator."""

    discriminator: Bundle

    def layout(self) -> Layout:
        return like(self.discriminator.tensors())


class Importance(Question, name="importance", required=False):
    """The mean score of the site's images, under the discriminator that comes with the request."""

    def layout(self) -> Layout:
        return {"score": Expected((), torch.float32, 0, 1)}


def discriminator() -> nn.Sequential:
    """One logit for each image. It has no BatchNorm, so that averaging it is harmless."""
    network = nn.Sequential()
    for inputs, outputs in pairwise([3, 16, 32, 64]):
        network.append(nn.Conv2d(inputs, outputs, 4, 2, 1)).append(nn.LeakyReLU(0.2))
    return network.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 1), nn.Flatten(0)])
