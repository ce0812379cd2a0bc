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
        """Every image draws one lot in its life. The highest are a uniform sample of all that the site has seen."""
        drawn = torch.rand(len(self.job.data), generator=self.job.random, device=self.job.compute.device).cpu()
        lots = torch.cat([drawn, self.state.get("lots", torch.empty(0))])
        self.state["lots"] = lots[remember_best(self, lots, self.options.buffer_size)]
