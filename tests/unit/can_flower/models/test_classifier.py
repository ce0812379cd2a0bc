"""The growing head, the backbones' sizes, and the frozen copy."""

import pytest
import torch
from torch import nn

from can_flower.config import Settings
from can_flower.models.classifier import Classifier, freeze
from tests.support import CPU

SMALL = Settings(model={"name": "cnn"}, data={"image_size": 8}, training={"batch_size": 8})


def classifier(classes, settings=SMALL):
    model = Classifier(settings)
    model.head.grow(classes)
    return model


def test_the_head_keeps_its_rows_as_it_grows():
    model = classifier(2)
    nn.init.ones_(model.head.bias)
    old = model.head.weight.clone()

    model.head.grow(5)

    assert torch.equal(model.head.weight[:2], old)
    assert model.head.bias.tolist() == [1, 1, 0, 0, 0]
    assert 0.1 < model.head.weight[2:].abs().max() <= (3 / 128) ** 0.5


def test_resnet18_has_the_size_of_the_cifar_variant():
    # torchvision's has 11,689,512: less its head of 513,000, and a 3×3 stem in place of 7×7.
    expected = 11_689_512 - 513_000 - 64 * 3 * (49 - 9)

    assert sum(each.numel() for each in Classifier(Settings()).parameters()) == expected


@pytest.mark.parametrize(("name", "left"), [("cnn", 0), ("cnn6", 0), ("resnet7", 4), ("resnet18", 0)])
def test_folding_batch_norm_changes_no_output(name, left):
    """Those after a pooling stay, and so do those of a ``Residual``, which is no plain sequence."""
    model, images = classifier(3, Settings(model={"name": name})), torch.randn(4, 3, 8, 8)
    model(3 * images + 1)

    frozen = freeze(model, CPU)

    assert sum(isinstance(module, nn.BatchNorm2d) for module in frozen.modules()) == left
    torch.testing.assert_close(frozen(images), model.eval()(images), rtol=1e-4, atol=1e-4)
