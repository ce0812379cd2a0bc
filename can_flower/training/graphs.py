"""A step that is recorded once as a CUDA graph, and then replayed with a single launch. No GPU has run this."""

import warnings
from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from can_flower.training.compute import Compute

WARMUP_STEPS = 2
"""Eager steps before the recording, so that optimisers have their state and cuDNN has chosen its kernels."""


class Graphed:
    """Calls ``step``, or with ``training.graphs`` replays it for inputs that have the shapes of the first.

    A replay runs no Python. So the step must take the same path every time, change tensors only in place, leave no
    gradients, never wait for the GPU, and draw only from torch's own generator and from ``generators``.
    """

    def __init__(self, step: Callable[..., tuple[Tensor, ...]], compute: Compute, *generators: torch.Generator) -> None:
        self.step = step
        self.compute = compute
        self.generators = generators
        self.graph: torch.cuda.CUDAGraph | None = None
        self.inputs: list[Tensor] = []
        self.outputs: tuple[Tensor, ...] = ()
        self.calls = 0

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        if not self.compute.graphs:
            return self.step(*inputs)
        if not self.calls:
            self.inputs = [torch.empty_like(each) for each in inputs]
        alike = [each.shape for each in inputs] == [each.shape for each in self.inputs]
        self.calls += alike
        if not alike or self.calls <= WARMUP_STEPS:
            return self._eagerly(*inputs)
        for own, given in zip(self.inputs, inputs, strict=True):
            own.copy_(given)
        self.graph = self.graph or self._record()
        self.graph.replay()
        return tuple(each.clone() for each in self.outputs)

    def _eagerly(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Run the step on the stream that records, since autograd returns to the stream where it first met a weight."""
        main = torch.cuda.current_stream()
        side = _side_stream(self.compute.device)
        side.wait_stream(main)
        with torch.cuda.stream(side), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "This instance was constructed with capturable=True")
            outputs = self.step(*inputs)
        main.wait_stream(side)
        return outputs

    def _record(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with warnings.catch_warnings(action="ignore"):  # Older releases of torch need this, and newer ones retire it.
            for generator in self.generators if hasattr(graph, "register_generator_state") else ():
                graph.register_generator_state(generator)
        with torch.cuda.graph(graph, stream=_side_stream(self.compute.device)):
            self.outputs = self.step(*self.inputs)
        return graph


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
