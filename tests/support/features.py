"""Features of three classes whose means and spread are known exactly."""

import torch

from can_flower.head import gaussian

CORNERS = torch.cartesian_prod(*[torch.tensor([-1.0, 1.0])] * 3).double()
"""Eight points with mean 0, and variance 1 in each of three independent directions."""


def images(places=(0, 1, 2), offset=0, repeats=5):
    """Each class has 8 × ``repeats`` images around 6 times a unit vector, or with ``None`` around (2, 2, 2)."""
    centres = [torch.full((3,), 2) if place is None else 6 * torch.eye(3)[place] for place in places]
    features = torch.cat([(CORNERS + centre + offset).repeat(repeats, 1) for centre in centres])
    return torch.arange(3).repeat_interleave(8 * repeats), features


def moments_of(labels, features, old=None):
    shapes = gaussian.moment_shapes(3, 3, drift=old is not None)
    zeros = {name: torch.zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}
    return gaussian.measure([(labels, features, old)], zeros)
