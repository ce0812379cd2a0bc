import pytest
import torch

from can_flower.models.tokens import centre_weights, chosen_layers, token_features


@pytest.mark.parametrize(("depth", "layers"), [(12, [3, 7, 11]), (40, [13, 26, 39]), (2, [0, 1]), (1, [0])])
def test_the_layers_end_each_third_of_the_network(depth, layers):
    assert chosen_layers(depth) == layers


def test_central_tokens_count_ten_times_and_no_token_is_dropped():
    edge, middle = [1, 1, 1, 1], [1, 10, 10, 1]

    assert (centre_weights(4) * 52).tolist() == pytest.approx([*edge, *middle, *middle, *edge])
    assert centre_weights(1).tolist() == [1]


@pytest.mark.parametrize("leading", [0, 1, 3])
def test_tokens_are_normalised_and_registers_are_left_out(leading):
    # With two features, a normalised token is (−1, 1) or (1, −1). Of 3 × 3 tokens the middle one has 10 of 18 parts.
    rising, falling = [0.0, 100], [500.0, 300]
    layer = torch.tensor([[falling, rising, rising][:leading] + [falling] * 4 + [rising] + [falling] * 4])

    pooled, *others = token_features(torch.tensor([[7.0]]), [layer, layer], 3)

    expected = [-2 / 18, 2 / 18] * 2 + [1, -1] * bool(leading)
    assert pooled.item() == 7 and torch.cat(others, dim=1)[0].tolist() == pytest.approx(expected, abs=1e-6)
