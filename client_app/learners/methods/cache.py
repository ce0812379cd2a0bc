"""Federated averaging with a cache: the "FedAvg" row of the survey's benchmark."""

import torch

from can_flower.messages.exchange import answers
from can_flower.messages.training import End
from client_app.learners.base import Learner
from client_app.learners.parts.memory import MemoryOptions, remember_best, with_memory


class CacheLearner(Learner):
    Options = MemoryOptions
    training_images = with_memory

    @answers(End)
    def end_task(self, request: End) -> None:
        """Keep a uniform sample of all images so far: each draws one random number, and the highest stay."""
        drawn = torch.rand(len(self.job.data), generator=self.job.random, device=self.job.compute.device).cpu()
        lots = torch.cat([drawn, self.state.get("lots", torch.empty(0))])
        kept = remember_best(self, lots, self.options.buffer_size)
        self.state["lots"] = lots[kept]
