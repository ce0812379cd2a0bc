"""Low-rank changes to a pretrained network's linear layers (LoRA, Hu et al., ICLR 2022): W becomes W + up·down."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from can_flower.messages import Tensors
from can_flower.models.external import ExternalBackbone

RANK = 8


def tuned_layers(backbone: nn.Module) -> dict[str, nn.Linear]:
    """Return the upper two thirds of each network's linear layers, by name. No gradient need reach the others."""
    tuned: dict[str, nn.Linear] = {}
    for prefix, network in backbone.named_modules():
        if isinstance(network, ExternalBackbone):
            layers = [(name, each) for name, each in network.named_modules(prefix=prefix) if type(each) is nn.Linear]
            tuned |= layers[len(layers) // 3 :]
    return tuned


def initial_factors(backbone: nn.Module) -> Tensors:
    """Return factors that change nothing yet: each ``down`` is random, and each ``up`` is zero."""
    factors = {}
    for name, layer in tuned_layers(backbone).items():
        factors[f"{name}/down"] = torch.randn(RANK, layer.in_features) / layer.in_features**0.5
        factors[f"{name}/up"] = torch.zeros(layer.out_features, RANK)
    return factors


@contextmanager
def applied(backbone: nn.Module, factors: Tensors) -> Iterator[None]:
    """Add the factors' effect to the layers' outputs during the block. The weights stay as they are."""
    with ExitStack() as hooks:
        for name, layer in tuned_layers(backbone).items():
            change = partial(_changed_output, factors[f"{name}/down"], factors[f"{name}/up"])
            hooks.enter_context(layer.register_forward_hook(change))
        yield


@torch.no_grad()
def merge(backbone: nn.Module, factors: Tensors) -> None:
    """Add the factors' product to the weights, so that the network keeps its form and its speed."""
    for name, layer in tuned_layers(backbone).items():
        layer.weight += (factors[f"{name}/up"] @ factors[f"{name}/down"]).to(layer.weight)


def _changed_output(down: Tensor, up: Tensor, layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return output + inputs[0] @ down.T @ up.T
