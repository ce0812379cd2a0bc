"""For methods whose only need is that the sites work on a finished task's images while those are still there."""

from can_flower.head.exchanges import End
from strategies.continual import ContinualStrategy


class EndingStrategy(ContinualStrategy):
    def after_task(self) -> None:
        self.sites.each(End())
