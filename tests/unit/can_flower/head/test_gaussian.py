import pytest
import torch

from can_flower.config import Settings
from can_flower.head import gaussian
from can_flower.models.classifier import Classifier
from can_flower.models.descriptor import DescriptorOptions, regions


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def moments(labels, features, old=None, classes=2):
    shapes = gaussian.moment_shapes(classes, len(features[0]), drift=old is not None)
    zeros = {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}
    return gaussian.measure([(torch.tensor(labels), tensor(features), old and tensor(old))], zeros)


def test_sums_give_the_means_the_scatter_and_the_discriminant():
    # Means 1 and 6; squared distances from them add up to 2 + 8; so Σ = 2.5, and 3 with a fifth added.
    gaussians = gaussian.gaussians_of(moments([0, 0, 1, 1], [[0], [2], [4], [8]], classes=3))
    weight, bias = gaussian.discriminant(gaussians, shrinkage=0.2)

    assert (gaussians.means.tolist(), gaussians.scatter.item()) == ([[1], [6], [0]], 10)
    assert weight[:, 0].tolist() == pytest.approx([1 / 3, 2, 0])
    assert bias.tolist() == pytest.approx([-1 / 6, -6, gaussian.NEVER])


def test_cosine_weights_have_one_length_about_the_centre():
    # The means 1, 2 and 9 lie at −3, −2 and 5 from their centre, 4. With Σ = 1 their mean length is 10/3.
    gaussians = gaussian.Gaussians(tensor([1, 1, 2, 0]), tensor([[1], [2], [9], [0]]), tensor([[2]]))

    weight, bias = gaussian.discriminant(gaussians, shrinkage=1, cosine=True)

    assert weight[:, 0].tolist() == pytest.approx([-10 / 3, -10 / 3, 10 / 3, 0])
    assert bias.tolist() == pytest.approx([40 / 3, 40 / 3, -40 / 3, gaussian.NEVER])


def test_the_drift_is_pulled_towards_the_identity():
    # Old features have mean 1 and variance 1, and new = 3 × old + 2. With a ridge of 1, W = (3 + 1) / (1 + 1).
    # The new mean is 5, so the shift is 3. The fit gives 3 and 7 for 2 and 8: a residual of 1.
    drift = gaussian.fit_drift(moments([0, 1], [[2], [8]], old=[[0], [2]]), ridge=1)
    moved = gaussian.move(gaussian.Gaussians(tensor([10]), tensor([[4]]), tensor([[5]])), drift)

    assert [each.item() for each in drift] == pytest.approx([2, 3, 1])
    assert (moved.means.item(), moved.scatter.item()) == pytest.approx((11, 4 * 5 + 10 * 1))


def test_old_classes_follow_a_shear_of_the_features():
    # new = (x, x + y).
    old, new = [[0, 0], [1, 0], [0, 1]], [[0, 0], [1, 1], [0, 1]]
    drift = gaussian.fit_drift(moments([0, 0, 1], new, old), ridge=1e-12)

    moved = gaussian.move(gaussian.Gaussians(tensor([1]), tensor([[2, 5]]), tensor([[1, 0], [0, 1]])), drift)

    torch.testing.assert_close(moved.means, tensor([[2, 7]]))
    torch.testing.assert_close(moved.scatter, tensor([[1, 1], [1, 2]]))


def test_more_of_an_old_class_is_pooled_with_it():
    # Class 0 is 0, 2 and then 7: mean 3, and 9 + 1 + 16. Class 1 adds 2.
    old = gaussian.gaussians_of(moments([0, 0], [[0], [2]], classes=1))

    merged = gaussian.merge(old, gaussian.gaussians_of(moments([0, 1, 1], [[7], [9], [11]])))

    assert (merged.counts.tolist(), merged.means.tolist()) == ([3, 2], [[3], [10]])
    assert merged.scatter.item() == pytest.approx(28)


def test_the_regions_are_the_halves_and_the_centre():
    maps = torch.arange(16.0).view(1, 1, 4, 4)

    assert [each.item() for each in regions(maps)] == [3.5, 11.5, (5 + 6 + 9 + 10) / 4]
    assert [each.item() for each in regions(torch.ones(1, 1, 1, 1))] == [1, 1, 1]


def test_a_mirrored_descriptor_cannot_tell_left_from_right():
    options = DescriptorOptions(descriptor="stages", mirror=True)
    model, images = Classifier(Settings(model={"name": "cnn"}), options).eval(), torch.randn(2, 3, 16, 16)

    assert model.backbone(images).shape == (2, 3 * (16 + 32 + 64 + 128))
    torch.testing.assert_close(model.backbone(images), model.backbone(images.flip(3)))


def test_folding_classes_adds_the_scatter_of_their_means():
    # 0, 2, 4 and 8 have the mean 3.5, and 12.25 + 2.25 + 0.25 + 20.25 = 35 about it. The third class adds 2.
    gaussians = gaussian.gaussians_of(moments([0, 0, 1, 1, 2, 2], [[0], [2], [4], [8], [9], [11]], classes=3))

    counts, means, scatter = gaussian.fold(gaussians, into=1, others=[0, 3])

    assert (counts.tolist(), means[:, 0].tolist(), scatter.item()) == ([0, 4, 2, 0], [0, 3.5, 10, 0], 37)
    assert gaussians.scatter.item() == 12


def test_dropping_a_class_keeps_the_covariance():
    # The scatter is 10 for 4 images, so 5 for the 2 that are left.
    counts, means, scatter = gaussian.without(
        gaussian.gaussians_of(moments([0, 0, 1, 1], [[0], [2], [4], [8]])), label=0
    )

    assert (counts.tolist(), means[:, 0].tolist(), scatter.item()) == ([0, 2], [0, 6], 5)
