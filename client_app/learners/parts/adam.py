"""Adam whose moments last from round to round of a task, in the site's state."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from can_flower.messages import under
from can_flower.training.transfers import move_all
from client_app.learners.base import Learner


class KeptAdam(torch.optim.Adam):
    """Adam that resumes from the site's state within a task, and starts afresh with a new one.

    Its learning rate follows the run's schedule, scaled to be ``peak`` where that is ``training.lr``.
    """

    def __init__(self, learner: Learner, name: str, parameters: Iterable[Tensor], peak: float, **options: Any) -> None:
        training = learner.job.settings.training
        trained = [each for each in parameters if each.requires_grad]
        super().__init__(trained, peak * learner.round_lr / training.lr, fused=training.fused or None, **options)
        self.learner = learner
        self.group = f"adam/{name}/"
        self.prefix = f"{self.group}{learner.task.index}/"
        stored = under(self.prefix, learner.state)
        placed = move_all(stored, learner.job.compute.device)
        for index, parameter in enumerate(trained):
            if f"{index}/step" in stored:
                self.state[parameter]["step"] = (placed if training.fused else stored)[f"{index}/step"].clone()
                for key in ("exp_avg", "exp_avg_sq"):  # The fused step wants the parameter's own layout.
                    self.state[parameter][key] = torch.empty_like(parameter).copy_(placed[f"{index}/{key}"])

    def keep(self) -> None:
        """Store the optimiser's moments in the site's state. Call this after the last step."""
        self.learner.drop_state(self.group)
        for index, parameter in enumerate(self.param_groups[0]["params"]):
            self.learner.state |= {f"{self.prefix}{index}/{key}": each for key, each in self.state[parameter].items()}
