import pytest
from torch import nn

from can_flower.config import TrainingSettings
from can_flower.data.images import Batch
from can_flower.training import loop, seeds
from can_flower.training.compute import Compute
from tests.support import CPU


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


def test_seeds_differ_with_every_part():
    assert len({seeds.derive_seed(*parts) for parts in [(1, 23), (12, 3), (1, "23"), (1, 23, "")]}) == 4
