import pytest
import torch

from can_flower.head import gaussian, shrinkage
from can_flower.head.gaussian import Gaussians


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def test_a_standardised_head_shrinks_each_feature_by_its_own_variance():
    # The variances are 1 and 199, and each first gains a hundredth of their mean. Shrinkage 1 gives 3 and 399.
    # So Σ⁻¹μ = ±(1, 1). A class's mean then leads by 402, which is scaled to 40.
    gaussians = Gaussians(tensor([1, 1]), tensor([[3, 399], [-3, -399]]), tensor([2, 0, 398]))

    weight, bias = gaussian.discriminant(gaussians, shrinkage=1, standardised=True)

    assert (weight * 402 / 40).flatten().tolist() == pytest.approx([1, 1, -1, -1])
    assert bias.tolist() == pytest.approx([-20, -20])


def test_a_difference_gives_the_images_that_were_added():
    # To 0 and 2 came 4 and 8, and the second class's 5. Those four have the mean 3.5 and the scatter 35.
    part = Gaussians(tensor([2, 0, 1]), tensor([[1], [0], [9]]), tensor([2]))
    whole = Gaussians(tensor([4, 1, 1]), tensor([[3.5], [5], [9]]), tensor([35]))

    added = gaussian.difference(whole, part)

    assert (added.counts.tolist(), added.means.tolist(), added.scatter.tolist()) == ([2, 1, 0], [[6], [5], [0]], [8])


def test_expected_errors_are_the_gaussian_tails_beyond_the_boundary():
    # The head looks at x + y, which has the variance 1 + 2·0.5 + 2 = 4 over 30 − 2 degrees of freedom.
    # The classes lie 1 and 2 deviations from the boundary: Φ(−1) = 0.158655, and Φ(−2) = 0.022750.
    weight, bias = tensor([[1, 1], [-1, -1], [0, 0]]), tensor([0, 0, gaussian.NEVER])
    held_out = Gaussians(tensor([10, 20, 0]), tensor([[1, 1], [-4, 0], [0, 0]]), 28 * tensor([1, 0.5, 2]))

    assert shrinkage.expected_errors(weight, bias, held_out) == pytest.approx(1.58655 + 0.45500, abs=1e-4)


@pytest.mark.parametrize(
    ("errors", "expected"),
    [([0, 0, 0, 0], 0.3), ([15, 16, 17, 30], 0.3), ([15, 16, 17.1, 30], 0.03), ([30, 20, 18, 15], 1)],
)
def test_the_usual_shrinkage_stays_unless_another_is_clearly_better(errors, expected):
    """With 15 errors at best, half a standard error is √16 / 2 = 2."""
    assert shrinkage.chosen(errors) == expected
