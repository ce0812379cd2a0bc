import copy

import pytest
import torch
from torch import nn

from can_flower.config import Settings, TrainingSettings
from can_flower.data.images import Batch
from can_flower.models.classifier import Classifier, freeze
from can_flower.training import loop, seeds
from can_flower.training.compute import Compute
from strategies.methods.can import Synthesis
from strategies.replay.buffers import quantise
from tests.support import CPU
from tests.support.bench import strategy_of

SMALL = Settings(model={"name": "cnn"}, data={"image_size": 8}, training={"batch_size": 8})


def classifier(classes, settings=SMALL):
    model = Classifier(settings)
    model.head.grow(classes)
    return model


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize(("momentum", "expected"), [(0.5, 0.2064), (0, 0.3664)])
def test_two_steps_of_sgd(fused, momentum, expected):
    # The loss is 3w, w starts at 1, and decay adds 0.2w. Step 1: v = 3.2 and w = 0.68.
    # Step 2: v = momentum × 3.2 + 3.136, at the same rate of 0.1.
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    settings = TrainingSettings(momentum=momentum, weight_decay=0.2, fused=fused, device="cpu", precision="float32")
    compute = Compute.choose(settings)

    loss = loop.train(model, lambda _: 3 * model.weight.sum(), [Batch(None, None)] * 2, 0.1, compute)

    assert model.weight.item() == pytest.approx(expected)
    assert loss == pytest.approx((3 + 2.04) / 2)


@pytest.mark.parametrize("native", [True, False])
def test_only_auto_lets_the_hardware_choose_the_precision(native, monkeypatch):
    monkeypatch.setattr(f"{Compute.__module__}.has_bfloat16", lambda _: native)

    for precision, expected in [("auto", native), ("float32", False), ("bfloat16", True)]:
        assert Compute.choose(TrainingSettings(device="cpu", precision=precision)).bfloat16 == expected


def test_gradients_are_clipped():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)

    loop.train(model, lambda _: 500 * model.weight.sum(), [Batch(None, None)], 0.1, CPU)

    assert model.weight.item() == pytest.approx(-0.1 * 10)


def test_the_rate_follows_landers_cosine():
    rates = [loop.learning_rate(TrainingSettings(), finished) for finished in (0, 50, 100)]

    assert rates == pytest.approx([0.04, 0.0205, 0.001])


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


@pytest.mark.parametrize("name", ["cnn", "cnn6", "resnet18"])
def test_folding_batch_norm_changes_no_output(name):
    model, images = classifier(3, Settings(model={"name": name})), torch.randn(4, 3, 8, 8)
    model(3 * images + 1)

    frozen = freeze(model, CPU)

    assert not any(isinstance(module, nn.BatchNorm2d) for module in frozen.modules())
    torch.testing.assert_close(frozen(images), model.eval()(images), rtol=1e-4, atol=1e-4)


def test_seeds_differ_with_every_part():
    assert len({seeds.derive_seed(*parts) for parts in [(1, 23), (12, 3), (1, "23"), (1, 23, "")]}) == 4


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
