"""GLFC's channel to the server: gradients through a fixed random network, from which images can be rebuilt."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from can_flower.messages import Bundle
from can_flower.messages.exchange import Exchange, Expected, Layout, Reveals


class Prototypes(Exchange):
    """A gradient through the encoder for each of the task's classes that the site has."""

    name = "prototypes"
    combine = None
    reveals = Reveals.IMAGE_LIKENESS
    required = False

    classes: int
    encoder: Bundle

    def layout(self) -> Layout:
        length = sum(each.numel() for each in self.encoder.tensors().values())
        return {"gradients": Expected([range(1, self.classes + 1), length], torch.float32)}


def encoder(image_size: int, classes: int) -> nn.Sequential:
    """Build the small random network whose gradients the sites send."""
    network = nn.Sequential()
    for inputs, stride in [(3, 2), (12, 2), (12, 1)]:
        network.append(nn.Conv2d(inputs, 12, 5, stride, 2)).append(nn.Sigmoid())
    # With a single output, cross-entropy would have no gradient.
    network.extend([nn.Flatten(), nn.Linear(12 * math.ceil(image_size / 4) ** 2, max(2, classes))])
    for parameter in network.parameters():
        nn.init.uniform_(parameter, -0.5, 0.5)
    return network


def gradient_of(network: nn.Module, image: Tensor, label: Tensor) -> Tensor:
    """Return the flattened gradient of one image's cross-entropy. It can be differentiated if the image can."""
    loss = functional.cross_entropy(network(image[None]), label[None])
    parts = torch.autograd.grad(loss, [*network.parameters()], create_graph=image.requires_grad)
    return torch.cat([part.flatten() for part in parts])


def label_of(network: nn.Sequential, gradient: Tensor) -> Tensor:
    """Recover an image's label from its gradient.

    The last layer's inputs are positive, so only the true class's row of its gradient has a negative sum.
    """
    weight, bias = network[-1].parameters()
    return gradient[-weight.numel() - len(bias) : -len(bias)].view(weight.shape).sum(1).argmin()


def rebuild(network: nn.Sequential, gradient: Tensor, image_size: int, steps: int, kept: int) -> Tensor:
    """Search by L-BFGS for an image with this gradient, and return the last iterates that are finite."""
    label = label_of(network, gradient)
    image = torch.randn(3, image_size, image_size).to(gradient).requires_grad_()
    optimiser = torch.optim.LBFGS([image], lr=0.1)
    iterates = [image.detach().clone()]

    def distance() -> Tensor:
        squares = (gradient_of(network, image, label) - gradient).square().sum()
        (image.grad,) = (each.contiguous() for each in torch.autograd.grad(squares, image))
        return squares.detach()

    for _ in range(steps):
        optimiser.step(distance)
        if not image.isfinite().all():
            break
        iterates = [*iterates, image.detach().clone()][-kept:]
    return torch.stack(iterates)
