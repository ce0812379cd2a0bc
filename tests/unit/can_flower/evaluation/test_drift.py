import math

import pytest
import torch

from can_flower.evaluation import drift
from can_flower.evaluation.drift import Variation
from can_flower.head import gaussian
from can_flower.head.gaussian import Gaussians


def test_agreement_is_the_mean_cosine_between_pictures_of_different_classes():
    # The two pictures of class 0 are not compared. With the third they have the cosines 0.6 and 0.8.
    residuals = torch.tensor([[2.0, 0], [0, 5], [3, 4]])

    assert drift.agreement(residuals, torch.tensor([0, 0, 1])) == pytest.approx((0.7, math.sqrt(0.5 / 2)))
    assert drift.agreement(residuals, torch.tensor([1, 1, 1])) == (0, 0)


def test_the_main_direction_is_that_of_the_correlated_features_in_their_own_units():
    # Eleven images of one class allow two directions, and a width of 4 one. The first two features move as one.
    covariance = torch.tensor([[100.0, 10, 0, 0], [10, 1, 0, 0], [0, 0, 49, 0], [0, 0, 0, 50]], dtype=torch.float64)
    gaussians = Gaussians(torch.tensor([11.0]), torch.zeros(1, 4), 11 * covariance)

    deviations, (direction,) = gaussian.main_directions(gaussians)

    assert deviations.square().tolist() == pytest.approx([100.5, 1.5, 49.5, 50.5])
    assert direction[:2].square().sum() > 0.8 and direction[0] * direction[1] > 0
    assert not len(gaussian.main_directions(gaussians._replace(counts=torch.tensor([5.0])))[1])


@pytest.mark.parametrize(("shifted_feature", "flagged"), [(None, False), (0, False), (1, True)])
def test_a_batch_is_shifted_only_in_a_direction_in_which_known_pictures_do_not_vary(shifted_feature, flagged):
    # A shift of 3 beside 99 features of noise gives cosines of 9/108, twelve times the threshold.
    random, labels = torch.Generator().manual_seed(0), torch.arange(50) % 5
    means = 10 * torch.randn(5, 100, generator=random)
    features = means[labels] + torch.randn(50, 100, generator=random)
    if shifted_feature is not None:
        features[:, shifted_feature] += 3
    variation = Variation(means, torch.ones(100), torch.eye(100)[:1])

    assert drift.is_shifted(variation.unexplained(features, labels), labels) == flagged
