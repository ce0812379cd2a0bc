"""All that this product uses of torch and Flower beyond their supported interfaces. It is why Flower is pinned."""

import logging
from typing import Any

import torch
from flwr.app import Message
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.supercore.task_identity import TaskIdentity
from torch import Tensor


class ChannelStatistics(torch.autograd.Function):
    """Each channel's mean and biased variance, stacked. docs/performance.md has its gain over ``var_mean``."""

    @staticmethod
    def forward(context: Any, maps: Tensor) -> Tensor:
        mean, variance = torch.batch_norm_update_stats(maps.float(), None, None, 0.0)
        context.save_for_backward(maps, mean)
        return torch.stack([mean, variance])

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        maps, mean = context.saved_tensors
        share = maps.shape[1] / maps.numel()
        slope = 2 * share * gradient[1]
        intercept = share * gradient[0] - slope * mean
        return torch.addcmul(intercept.view(1, -1, 1, 1), maps, slope.view(1, -1, 1, 1)).to(maps.dtype)


def allow_messages() -> None:
    """Outside a Flower runtime, ``Message(...)`` raises until the task has an identity."""
    TaskIdentity.task_id = TaskIdentity.run_id = TaskIdentity.node_id = 1


def set_identifier(message: Message, identifier: str) -> None:
    message.metadata.__dict__["_message_id"] = identifier


def simulate(server: ServerApp, client: ClientApp, nodes: int, gpus: float) -> None:
    """Flower's simulation engine, on a Ray that is already running, without Flower's own log."""
    from flwr.simulation import run_simulation

    logging.getLogger("flwr").setLevel(logging.CRITICAL)
    resources = {"client_resources": {"num_cpus": 1, "num_gpus": gpus}}
    run_simulation(server, client, nodes, backend_config=resources)  # type: ignore[arg-type]
