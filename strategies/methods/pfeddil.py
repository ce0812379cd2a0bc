"""pFedDIL (Li et al., ECCV 2024) on the server: federated averaging, under each site's own predictor."""

from typing import Literal

from can_flower.messages.training import End
from strategies.continual import ContinualStrategy


class PfeddilStrategy(ContinualStrategy):
    class Options(ContinualStrategy.Options):
        head: Literal["trained"] = "trained"

    def after_task(self) -> None:
        self.sites.each(End())
