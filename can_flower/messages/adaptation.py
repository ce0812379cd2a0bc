"""The exchange in which the sites tune a small part of a backbone that then stays fixed (``model.adapt``)."""

import torch
from pydantic import Field

from can_flower.config import Count, Settings
from can_flower.data.tasks import Task
from can_flower.messages import Bundle
from can_flower.messages.exchange import Exchange, Expected, Layout, Reveals

LEARNING_RATE, BATCH_SIZE, MOST_STEPS = 0.0003, 8, 100
LARGEST_CHANGE = 8 * LEARNING_RATE * MOST_STEPS
"""Of one weight in a round. A step of Adam is below eight times its rate."""


class Adaptation(Exchange):
    """How a round of tuning has changed the backbone's low-rank factors, times the site's steps, and those steps."""

    name = "adaptation"
    combine = "sum"
    reveals = Reveals.WEIGHTS
    with_model = False

    feature_extractor: Bundle = Field(alias="describer")
    factors: Bundle
    minimum_count: Count
    """A site with fewer persons takes no step."""

    @classmethod
    def needed_by(cls, settings: Settings) -> str | None:
        return "model.adapt" if settings.model.adapt else None

    def fits(self, task: Task) -> bool:
        return task.index == 0

    def layout(self) -> Layout:
        most = MOST_STEPS * LARGEST_CHANGE
        changes = {name: Expected(each.shape, None, -most, most) for name, each in self.factors.tensors().items()}
        return changes | {"steps": Expected((), torch.int64, 0, MOST_STEPS)}
