"""Federated averaging with a cache: the "FedAvg" row of the survey's benchmark."""

import torch

from can_flower.messages import Payload
from client_app.learners.parts.memory import MemoryLearner


class CacheLearner(MemoryLearner):
    def answer_end(self) -> Payload:
        """Every image draws one lot in its life. The highest are a uniform sample of all that the site has seen."""
        drawn = torch.rand(len(self.job.data), generator=self.job.random, device=self.job.compute.device).cpu()
        lots = torch.cat([drawn, self.state.get("lots", torch.empty(0))])
        self.state["lots"] = lots[self.remember_best(lots)]
        return Payload()
