import pytest
import torch

from can_flower.head import gaussian, triangles


def test_a_triangle_has_the_rows_as_far_as_the_diagonal():
    square = torch.tensor([[1.0, 2, 4], [2, 3, 5], [4, 5, 6]])

    assert triangles.as_triangle(square).tolist() == [1, 2, 3, 4, 5, 6]
    assert triangles.as_square(torch.arange(1.0, 7)).tolist() == square.tolist()


def test_a_product_is_added_across_panels():
    width = 2 * triangles.PANEL_ROWS + 5
    vectors = torch.randint(-9, 9, (7, width), generator=torch.Generator().manual_seed(0)).float()

    total = triangles.add_product(torch.ones(triangles.triangle_size(width)), vectors, vectors)

    assert triangles.as_square(total).equal((vectors.T @ vectors + 1).double())


@pytest.mark.parametrize("shrinkage", [0.003, 1e-12])
def test_wide_sums_in_float32_give_the_answers_of_float64(shrinkage):
    # Fewer images than features, far from the origin: the scatter is singular, and its rounding is not small.
    width, random = gaussian.WIDEST_IN_FLOAT64 + 1, torch.Generator().manual_seed(0)
    labels = torch.arange(400) % 4
    features = 3 + torch.randn(400, width, generator=random) + 0.3 * torch.randn(4, width, generator=random)[labels]
    shapes = gaussian.moment_shapes(4, width, drift=False)

    def logits(types, shrinkage):
        zeros = {name: torch.zeros(shape, dtype=types(name, width)) for name, shape in shapes.items()}
        moments = gaussian.measure([(labels[:200], features[:200], None)], zeros)
        weight, bias = gaussian.discriminant(gaussian.gaussians_of(moments), shrinkage=shrinkage)
        logits = features[200:].double() @ weight.T + bias
        return logits - logits.mean(1, keepdim=True)  # What all classes share changes no answer.

    narrow, wide = logits(gaussian.moment_type, shrinkage), logits(lambda *_: torch.float64, 0.003)

    assert gaussian.moment_type("second", width) == torch.float32
    assert narrow.argmax(1).equal(labels[200:]) and wide.argmax(1).equal(labels[200:])
    if shrinkage == 0.003:
        assert (narrow - wide).norm() < 0.02 * wide.norm()
