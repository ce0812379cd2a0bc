"""The pretend GPU sees the faults that are planted here, and counts what a real one would pay for."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

from client_app.learners.base import Learner
from tests import support
from tests.support.pretend_gpu import DeviceFault, pretend_gpus

FAULTS = {
    "a sum with the host": lambda there: there + torch.ones(3),
    "a sum with another GPU": lambda there: there + there.to("cuda:1"),
    "the current GPU is another": lambda there: there.to("cuda:1") + torch.ones(3, device="cuda"),
    "a view": lambda there: there[1:].unsqueeze(0) @ torch.ones(2),
    "a result": lambda there: torch.cat([there.exp(), torch.ones(3)]),
    "a host's number in a list": lambda there: torch.stack([there[0], torch.tensor(1.0)]),
    "writing to a host's number": lambda there: torch.zeros(()).add_(there[0]),
    "a network left behind": lambda there: nn.Linear(3, 1)(there),
    "an input left behind": lambda there: copy.deepcopy(nn.Linear(3, 1).to("cuda"))(torch.ones(3)),
    "a gradient": lambda there: torch.autograd.grad(there.requires_grad_().sum(), there)[0] + torch.ones(3),
    "indices into the host": lambda there: torch.ones(3)[there.long()],
    "numpy": lambda there: there.numpy(),
    "an array": lambda there: np.asarray(there),
    "the host's generator": lambda there: torch.rand(3, generator=torch.Generator(), device="cuda"),
    "a GPU's generator": lambda there: torch.rand(3, generator=torch.Generator("cuda")),
    "a copy that has not arrived": lambda there: there.to("cpu", non_blocking=True).sum(),
    "a GPU that is not there": lambda there: there.to("cuda:2"),
}
COSTS = {
    "arithmetic": (lambda there: (there + 1) * torch.tensor(2.0), 0),
    "indices on the GPU": (lambda there: there[there.long()], 0),
    "a pinned copy": (lambda there: torch.ones(3).pin_memory().to("cuda", non_blocking=True), 0),
    "a copy that is not pinned": (lambda there: torch.ones(3).to("cuda", non_blocking=True), 1),
    "a copy in place": (lambda there: there.copy_(torch.ones(3)), 1),
    "a new tensor": (lambda there: torch.tensor([1, 2], device="cuda"), 1),
    "a copy back": (lambda there: there.cpu().numpy(), 1),
    "a list": (lambda there: there.tolist(), 1),
    "each number": (lambda there: [float(each) for each in there], 3),
    "a condition": (lambda there: bool(there.sum()), 1),
    "a mask": (lambda there: there[there > 0], 1),
    "a list of indices": (lambda there: there[[0, 1]], 1),
    "counts": (lambda there: there.long().bincount(), 1),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_it_refuses_what_cuda_would(fault):
    with pretend_gpus(2):
        there = torch.ones(3, device="cuda")
        with pytest.raises(DeviceFault):
            FAULTS[fault](there)


@pytest.mark.parametrize("case", COSTS)
def test_it_counts_waits(case):
    act, waits = COSTS[case]
    with pretend_gpus() as gpus:
        act(torch.ones(3, device="cuda"))

    assert len(gpus.waits) == waits


def test_it_counts_launches_and_copies():
    with pretend_gpus() as gpus:
        there = torch.ones(4).to("cuda")
        before = gpus.launches
        result = (there.view(2, 2) + 1).exp()  # A view launches nothing.
        assert gpus.launches - before == 2 and result.device == torch.device("cuda:0") and result.cpu().is_cpu

    assert gpus.copies == {"up": 1, "down": 1}


def test_a_fault_at_a_site_stops_the_run(config, tmp_path, monkeypatch):
    monkeypatch.setattr(Learner, "cross_entropy", lambda self, logits, labels: (logits + torch.zeros(2)).sum())

    with pretend_gpus(), pytest.raises(DeviceFault, match="mixes cpu and cuda:0"):
        support.train(config, tmp_path, "method.name=finetune", "training.device=cuda")
