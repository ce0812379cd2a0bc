"""A frozen backbone under the Gaussian head: one exchange per task, and no gradient steps."""

from typing import Literal

from can_flower.config import OUR_NETWORKS
from can_flower.console import warn
from strategies.continual import ContinualStrategy


class ClosedFormStrategy(ContinualStrategy):
    class Options(ContinualStrategy.Options):
        head: Literal["gaussian"] = "gaussian"
        descriptor: Literal["features", "stages"] = "stages"

    rounds = 0

    def before_task(self) -> None:
        if not self.task.index and self.settings.model.name in OUR_NETWORKS:
            warn(f"{self.settings.model.name} keeps its random weights. The preset `dinov2` has a trained network.")
