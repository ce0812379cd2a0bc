"""MFCL's generator, which the server trains and the sites draw from."""

from typing import Annotated

from pydantic import Field
from torch import nn

from can_flower.config import Count, Fixed, Positive, Section, Settings
from can_flower.models.generator import Decoder, GeneratorSettings

NOISE_LENGTH = 1000


class MfclSchedule(GeneratorSettings):
    width: Fixed[Annotated[int, Field(ge=2)]] = 128
    doublings: Fixed[Annotated[int, Field(ge=1, le=6)]] = 2
    batch_size: Annotated[int, Field(ge=2)] = 128
    steps: Count = 100
    """Adam steps that train the generator."""
    lr: Positive = 1e-3
    """The generator's learning rate."""


class GeneratorOptions(Section):
    synthesis: MfclSchedule = MfclSchedule()


def generator(settings: Settings, options: GeneratorOptions) -> nn.Sequential:
    """Build the network that maps noise to normalised images."""
    decoder = Decoder(settings.data.image_size, options.synthesis, NOISE_LENGTH, 0.8)
    return nn.Sequential(decoder, nn.Tanh(), nn.BatchNorm2d(3, affine=False))
