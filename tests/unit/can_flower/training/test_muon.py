from dataclasses import replace

import pytest
import torch
from torch import nn

from can_flower.config import TrainingSettings
from can_flower.data.images import Batch
from can_flower.training import loop, muon
from tests.support import CPU


def after_three_iterations(value):
    for _ in range(3):
        value = 3.4445 * value - 4.775 * value**3 + 2.0315 * value**5
    return value


@pytest.mark.parametrize("transposed", [False, True])
def test_singular_values_that_differ_threefold_come_out_about_equal(transposed):
    # The norm is 25, so the singular values start at 0.96 and 0.28.
    matrix = torch.tensor([[0.0, 24, 0], [-7, 0, 0]])
    expected = torch.tensor([[0, after_three_iterations(0.96), 0], [-after_three_iterations(0.28), 0, 0]])

    result = muon.orthogonalised(matrix.T).T if transposed else muon.orthogonalised(matrix)

    assert result.flatten().tolist() == pytest.approx(expected.flatten().tolist(), abs=1e-4)
    assert 0.6 < result[0, 1] < 1.2 and 0.6 < -result[1, 0] < 1.2


def test_filters_take_a_step_of_muon_whatever_their_gradients_size_and_the_rest_one_of_sgd():
    # The filter (3, 4) is first scaled to (0.6, 0.8). At half of training.lr, Muon's rate is 0.1.
    model = nn.Sequential(nn.Conv2d(2, 1, 1, bias=False), nn.Conv2d(1, 1, 1))
    filters, bias = model[0].weight, model[1].bias
    filters.data, bias.data = torch.tensor([3.0, 4]).view(1, 2, 1, 1), torch.zeros(1)
    compute = replace(CPU, training=TrainingSettings(lr=0.04, muon_lr=0.2, weight_decay=0))

    loop.train(model, lambda _: 0.001 * filters[0, 0].sum() + 2 * bias.sum(), [Batch(None, None)], 0.02, compute)

    assert filters.flatten().tolist() == pytest.approx([0.6 - 0.1 * after_three_iterations(1), 0.8], abs=1e-4)
    assert bias.item() == pytest.approx(-0.04)


def test_later_tasks_have_their_own_factor_on_the_rate():
    training = TrainingSettings(lr=0.1, later_lr=0.5, schedule="constant")

    assert [loop.learning_rate(training, 0, task) for task in range(3)] == [0.1, 0.05, 0.05]
