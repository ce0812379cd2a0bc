"""CAN's equations against arithmetic on paper. Eqs. 10 to 12 are in test_metrics.py."""

from math import log

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from can_flower.data.tasks import Task
from can_flower.methods import can
from can_flower.models.generator import Decoder, Generator, GeneratorSettings
from can_flower.replay import budgets, losses
from can_flower.replay.prior import BatchNormPrior
from strategies.replay.buffers import Pool
from tests.support import CPU, image_set


def logits(*rows):
    return torch.tensor(rows).log()


def test_eq_1_the_generator_has_the_layers_of_table_4():
    generator = Generator(32, GeneratorSettings(width=128))

    # Linear 256 → 8192 and its BatchNorm; convolutions 128 → 128 → 64 → 3, each with a BatchNorm.
    expected = 257 * 8192 + 2 * 8192 + 9 * (128 * 128 + 128 * 64 + 64 * 3) + 3 + 2 * (128 + 64 + 3)
    assert sum(each.numel() for each in generator.parameters()) == expected
    assert generator(torch.randn(2, 256)).shape == (2, 3, 32, 32)
    assert Generator(10, GeneratorSettings(width=4))(torch.randn(2, 256)).shape == (2, 3, 10, 10)


@pytest.mark.parametrize("kind", [Generator, Decoder])
def test_a_generator_computes_what_its_layers_do_one_by_one(kind):
    generator = kind(12, GeneratorSettings(width=4)).double().eval()
    maps = torch.randn(2, 4, 3, 3, dtype=torch.float64, requires_grad=True)
    fast, plain = generator.decoded(maps), generator.decode(maps)
    inputs, weights = [maps, *generator.decode.parameters()], torch.randn_like(plain)

    torch.testing.assert_close(fast, plain)
    torch.testing.assert_close(*(torch.autograd.grad(each, inputs, weights) for each in (fast, plain)))


def test_eq_2_one_lucky_image_makes_no_expert():
    # 1 of 1 scores 2/3, and 8 of 10 scores 9/12.
    scores = {"lucky": [can.expertise(1, 1)], "steady": [can.expertise(8, 10)]}

    assert scores == {"lucky": [2 / 3], "steady": [0.75]}
    assert can.expert_map(scores, 1) == ["steady"]


def test_eq_2_ties_go_by_name_and_no_images_is_no_candidacy():
    scores = {"b": [0.5, 0.1, can.expertise(0, 0)], "a": [0.5, None, None]}

    assert can.expert_map(scores, 3) == ["a", "b", None]


def test_eq_3_is_the_experts_cross_entropy():
    loss = can.navigation_loss(logits([0.5, 0.5], [0.75, 0.25]), torch.tensor([0, 1]))

    assert loss.item() == pytest.approx((log(2) + log(4)) / 2)


def test_eq_4_rewards_disagreement_only_where_the_reference_is_right():
    reference, server = logits([0.75, 0.25], [0.75, 0.25]), logits([0.5, 0.5], [0.1, 0.9])

    # Only the first row counts, and the mean is over both.
    expected = -(0.75 * log(1.5) + 0.25 * log(0.5)) / 2
    assert losses.gap_loss(reference, server, torch.tensor([0, 1])).item() == pytest.approx(expected)


def test_eq_5_mixes_the_two_losses():
    assert can.synthesis_loss(torch.tensor(2.0), -1.0, 0.67).item() == pytest.approx(0.66 - 0.67, abs=1e-6)


def test_eq_6_the_profiling_buffer_is_even_and_the_probe_lies_outside_it():
    # Image i is filled with i, and has the label i mod 3. The first task has two classes, the second one.
    pixels = torch.arange(18, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 8, 8, 3)
    pool = Pool(image_set(pixels, torch.arange(18) % 3).pack(), [range(2), range(2, 3)], 8, CPU)

    *bundles, sizes = pool.for_profiling()
    buffer, probe = (bundle.tensors()["pixels"][:, 0, 0, 0].tolist() for bundle in bundles)

    # Four images each. The second task has six, so three repeat and three are left to measure on.
    assert buffer == [0, 1, 3, 4, 2, 5, 8, 2]
    assert probe == [6, 7, 9, 10, 12, 13, 15, 16, 11, 14, 17]
    assert sizes == [8, 3]


def test_where_tasks_share_a_class_each_keeps_its_own_images_of_it():
    def filled(values, labels):
        return image_set(torch.tensor(values, dtype=torch.uint8).view(-1, 1, 1, 1).expand(-1, 8, 8, 3), labels)

    # The first task had a and b. The second has b again, in another domain, and c.
    old = Pool(filled([0, 10, 20, 30, 40], [0, 1, 1, 1, 0]).pack(), [range(2)], 1, CPU)
    images, owners = old.renewed(
        filled([100, 200, 255], [0, 1, 2]), Task([["a", "b"], ["b", "c"]], [["day"], ["night"]])
    )

    # The fresh a replaces the old ones. Of the old b, two buffers' worth stay with the first task.
    assert images.pixels[:, 0, 0, 0].tolist() == [round(255 * (each - 10) / 245) for each in (100, 200, 255, 10, 20)]
    assert (images.labels.tolist(), owners) == ([0, 1, 2, 1, 1], [0, 1, 1, 0, 0])
    assert Pool(images.pack(), [range(2), range(2, 3)], 4, CPU, owners).queues == [[0, 3, 4], [1, 2]]


def test_eq_7_inverts_accuracy_above_a_floor():
    assert can.forgetting_weights([0.8, 0.2, 0.01], epsilon=0.05) == [1.25, 5, 20]


@pytest.mark.parametrize(
    ("weights", "size", "expected"),
    [
        ([1.25, 5, 20], 100, [5, 19, 76]),  # 4.76, 19.05 and 76.19
        ([1, 1, 1], 250, [84, 83, 83]),
        ([1, 0, 1], 3, [2, 0, 1]),
    ],
)
def test_eq_8_shares_the_buffer_by_weight(weights, size, expected):
    assert budgets.replay_budgets(weights, buffer_size=size) == expected


@given(st.lists(st.floats(1, 20), min_size=1, max_size=12), st.integers(1, 2000))
def test_eq_8_spends_the_whole_buffer_within_one_image_of_each_share(weights, size):
    split = budgets.replay_budgets(weights, buffer_size=size)

    assert sum(split) == size
    assert all(abs(got - size * weight / sum(weights)) < 1 for got, weight in zip(split, weights, strict=True))


def test_eq_9_distils_the_old_logits_at_temperature_2():
    # Halving the logits takes square roots: 9:1 becomes 3:1. The student's new class is ignored.
    divergence = losses.distillation_loss(logits([1.0, 1.0, 99.0]), logits([9.0, 1.0]), 2)

    expected = 4 * (0.75 * log(1.5) + 0.25 * log(0.5))
    assert divergence.item() == pytest.approx(expected)
    assert losses.replay_loss(torch.tensor(3.0), divergence, (0.5, 2)).item() == pytest.approx(1.5 + 2 * expected)


def test_eqs_13_and_14():
    # n = 6 and 24 old classes: κ = log2(4) = 2 and δ = 2.
    assert losses.loss_weights(24, 6, alpha_current=0.2, alpha_base=0.4) == pytest.approx((0.15, 1.6))
    # The weights that LANDER's code gives for 80 old classes of 100.
    lander = losses.loss_weights(80, 100, alpha_current=0.2, alpha_base=0.4)
    assert lander == pytest.approx((0.2630, 2.0294), abs=1e-4)


def test_the_batch_norm_prior_measures_distance_from_the_running_statistics():
    layer = nn.BatchNorm2d(1).eval()
    prior = BatchNormPrior(layer, momentum=0.9)

    layer(torch.tensor([1.0, 5.0]).view(2, 1, 1, 1))  # Mean 3 and variance 4, against 0 and 1.
    assert float(prior.loss()) == pytest.approx(3 + 3)

    prior.end_round()
    layer(torch.tensor([13.0, 13.0]).view(2, 1, 1, 1))  # Blended: mean 2.7 + 1.3, variance 3.6 + 0.
    assert float(prior.loss()) == pytest.approx(4 + 2.6)


class Activating(nn.BatchNorm2d):
    def forward(self, maps):
        return super().forward(maps).relu()


@pytest.mark.parametrize(("kind", "affine"), [(nn.BatchNorm2d, True), (nn.BatchNorm2d, False), (Activating, True)])
def test_the_prior_leaves_the_layer_as_it_is_and_has_the_gradient_of_mean_and_variance(kind, affine):
    layer = kind(3, affine=affine).eval().requires_grad_(False)
    for each in (*layer.parameters(), layer.running_mean, layer.running_var):
        each.uniform_(0.5, 2)
    maps = torch.randn(4, 3, 5, 5, requires_grad=True)
    plain = layer(maps), torch.stack([maps.mean((0, 2, 3)), maps.var((0, 2, 3), correction=0)])
    weights, prior = [torch.randn_like(each) for each in plain], BatchNormPrior(layer, momentum=0)

    observed = layer(maps), prior.latest[layer]

    torch.testing.assert_close(observed, plain)
    torch.testing.assert_close(*(torch.autograd.grad(each, maps, weights) for each in (observed, plain)))
