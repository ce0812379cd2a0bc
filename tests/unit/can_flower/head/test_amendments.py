"""Signed changes to the sums behind the Gaussians."""

import pytest
import torch

from can_flower.head import gaussian
from can_flower.head.triangles import as_square


def sums_of(labels, features, dtype=torch.float64):
    shapes = gaussian.moment_shapes(2, features.shape[1], drift=False)
    zeros = {
        name: torch.zeros(shape, dtype=dtype if name == "second" else torch.float64) for name, shape in shapes.items()
    }
    return gaussian.measure([(labels, features, None)], zeros)


def test_an_amendment_erases_one_point_and_moves_another():
    # Class 0 has 1, 3 and 8, and class 1 has 10 and 14. The 14 is erased, and the 8 moves to class 1.
    before = gaussian.gaussians_of(sums_of(torch.tensor([0, 0, 0, 1, 1]), torch.tensor([[1.0], [3], [8], [10], [14]])))
    moved = {"corrected": torch.tensor([1]), "corrected_sums": torch.tensor([[8.0]], dtype=torch.float64)}
    amendment = sums_of(torch.tensor([1]), torch.tensor([[14.0]])) | moved

    after = gaussian.amended(before, gaussian.signed_change(amendment, former=[0], present=[1]))

    assert (after.counts.tolist(), after.means.flatten().tolist()) == ([2, 2], pytest.approx([2, 9]))
    assert after.scatter.tolist() == pytest.approx([4])  # Each point is 1 from its mean.


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-11), (torch.float32, 1e-3)])
def test_thousands_of_changes_do_not_wear_the_sums_down(dtype, tolerance):
    """Features lie three deviations from zero, so the second moment is ten times the scatter."""
    random = torch.Generator().manual_seed(0)
    features, labels = 3 + torch.randn(7700, 8, generator=random), torch.arange(7700) % 2
    gaussians = gaussian.gaussians_of(sums_of(labels[:200], features[:200], dtype))

    for first in range(0, 7500, 5):  # 1,500 times, five come and the oldest five go.
        new, old = (sums_of(labels[at : at + 5], features[at : at + 5], dtype) for at in (200 + first, first))
        gaussians = gaussian.merge(gaussians, gaussian.gaussians_of(new))
        gaussians = gaussian.amended(gaussians, {name: -each for name, each in old.items()})

    left = features[7500:].double().view(100, 2, 8)
    centred = (left - left.mean(0)).flatten(0, 1)
    torch.testing.assert_close(gaussians.means, left.mean(0), rtol=0, atol=1e-9)
    assert (as_square(gaussians.scatter) - centred.T @ centred).abs().max() < tolerance * 200
