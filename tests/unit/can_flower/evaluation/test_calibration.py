import math

import pytest
import torch

from can_flower.evaluation import calibration
from can_flower.evaluation.calibration import CANDIDATES, NOVELTY_EDGES, Calibration, set_aside_count, softened
from can_flower.models.classifier import LinearHead
from can_flower.models.committee import Mixture
from client_app.handlers.moments import subset_of
from tests.support.bench import images_of


def answers(right, wrong, gap):
    """Two classes. The model always prefers class 0, by this gap."""
    logits = torch.tensor([[gap, 0.0]]).repeat(right + wrong, 1)
    return calibration.sums(logits, torch.tensor([0] * right + [1] * wrong), torch.full((right + wrong,), 0.5))


def confidence(fitted, gap):
    return softened(torch.tensor([[gap, 0.0]]), fitted.temperature, fitted.tail)[0, 0].item()


def test_a_temperature_divides_the_gaps_and_a_tail_doubts_wide_ones():
    # A gap of 2·ln 3 at temperature 2 gives odds of 3 to 1. With a tail of ½, (1 + ½·4/2)⁻² gives 4 to 1.
    assert softened(torch.tensor([[2 * math.log(3), 0]]), 2, 0)[0].tolist() == pytest.approx([0.75, 0.25])
    assert softened(torch.tensor([[4.0, 0, -1e30]]), 2, 0.5)[0].tolist() == pytest.approx([0.8, 0.2, 0])


def test_the_sums_are_the_log_loss_of_the_top_probability():
    totals, plain = answers(right=2, wrong=1, gap=math.log(3)), CANDIDATES.index((1, 0))

    assert totals["loss"][plain].item() == pytest.approx(2 * math.log(4 / 3) + math.log(4))
    assert totals["loss_if_wrong"][plain].item() == pytest.approx(3 * math.log(4))
    assert totals["novelty"].sum() == 3


@pytest.mark.parametrize("gap", [0.5, 30.0, 20_000.0])
def test_a_model_is_as_sure_as_it_is_right_with_one_more_mistake(gap):
    assert confidence(Calibration.fit(answers(70, 29, gap)), gap) == pytest.approx(70 / 100, abs=0.005)
    assert confidence(Calibration.fit(answers(24, 0, gap)), gap) == pytest.approx(24 / 25, abs=0.005)


def test_no_temperature_is_below_the_coldest():
    # To be 96% sure of a gap of 0.5 takes T = 0.5 / ln 24 = 0.16. At T = 1 the surest is a softmax: 1 / (1 + e^−0.5).
    fitted = Calibration.fit(answers(24, 0, 0.5), coldest=1)

    assert (fitted.temperature, fitted.tail) == (1, 0) and confidence(fitted, 0.5) == pytest.approx(0.6225, abs=1e-4)


def test_too_few_images_calibrate_nothing():
    assert Calibration.fit(answers(19, 0, 1.0)) is None


def test_the_threshold_leaves_a_twentieth_above_it():
    # Of 99 images the rank is 0.95 · 100 = 95, half-way through the 8 that follow the first 91.
    histogram = torch.zeros(512, dtype=torch.float64)
    histogram[100], histogram[300] = 91, 8

    assert calibration.threshold_of(histogram) == pytest.approx(NOVELTY_EDGES[300:302].mean().item())


def test_novelty_is_one_less_the_cosine_to_the_nearest_class():
    head, features = LinearHead(2), torch.tensor([[3.0, 4], [-5, -12]])
    head.assign(torch.tensor([[2.0, 0], [0, 7]]), torch.zeros(2))

    assert head.novelty(features).tolist() == pytest.approx([1 - 4 / 5, 1 + 5 / 13])
    head.centres = torch.tensor([[6.0, 8], [0, -1]])
    assert head.novelty(features).tolist() == pytest.approx([0, 1 - 12 / 13], abs=1e-6)


def test_a_mixtures_novelty_is_its_doubt():
    mixture = Mixture(1)
    mixture.assign(torch.zeros(3, 1), torch.tensor([math.log(3), 0, 0]))

    assert mixture.novelty(torch.ones(1, 1)).item() == pytest.approx(0.25)


@pytest.mark.parametrize(("images", "aside"), [(9, 0), (10, 5), (29, 5), (30, 6), (100, 20)])
def test_both_sums_reach_the_minimum_count(images, aside):
    assert set_aside_count(images, 0.2, 5) == aside
    assert set_aside_count(images, 0, 5) == 0


def test_each_image_is_in_one_part():
    data = images_of([0] * 9 + [2] * 30)

    fitted, aside = (subset_of(data, part, 0.2, 5).rows.tolist() for part in ("fitted", "aside"))

    assert aside == [9, 14, 19, 24, 29, 34] and sorted(fitted + aside) == list(range(39))
