"""Synthetic images: how they are made, and stored in 8 bits."""

import copy

import pytest
import torch
from torch import nn

from can_flower.config import Settings
from can_flower.models.classifier import Classifier
from strategies.methods.can import Synthesis
from strategies.replay.buffers import quantise
from tests.support import CPU
from tests.support.bench import strategy_of

SMALL = Settings(model={"name": "cnn"}, data={"image_size": 8}, training={"batch_size": 8})


def classifier(classes, settings=SMALL):
    model = Classifier(settings)
    model.head.grow(classes)
    return model


def test_synthetic_images_survive_8_bits_to_half_a_step():
    images = torch.linspace(-3, 7.2, 2 * 8 * 8 * 3).view(2, 8, 8, 3)

    (batch,) = quantise(images, torch.tensor([0, 1]), CPU).in_order()

    assert (batch.images.permute(0, 2, 3, 1) - images).abs().max() <= 10.2 / 255 / 2


class Brightness(nn.Module):
    """Says class 0 for a bright image and class 1 for a dark one, or the reverse."""

    def __init__(self, sign):
        super().__init__()
        self.sign, self.rows = sign, set()

    def forward(self, images):
        self.rows.add(len(images))
        return self.sign * images.mean((1, 2, 3))[:, None] * torch.tensor([5.0, -5.0])


@pytest.mark.parametrize("sign", [1, -1])
def test_synthesis_follows_each_classs_expert_and_leaves_the_model_alone(sign):
    model, experts = classifier(2), [Brightness(sign), Brightness(sign)]
    before = copy.deepcopy(model.state_dict())
    schedule = {"width": 8, "warmup_rounds": 1, "rounds": 2, "steps": 10, "batch_size": 12, "reference_steps": 1}
    method = {"name": "can", "synthesis": schedule | {"lr": 0.02}, "bn_weight": 0.001}

    (pool,) = Synthesis(strategy_of(SMALL.model_copy(update={"method": method}), model), experts).run().in_order()

    assert pool.labels.bincount().tolist() == [12, 12]
    assert [expert.rows for expert in experts] == [{6}, {6}]
    assert torch.equal(experts[0](pool.images).argmax(1), pool.labels)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
