"""The server's half of synthetic replay, for methods that differ only in how they make the images."""

from typing import cast

from can_flower.config import Count
from can_flower.console import warn
from can_flower.data.images import ImageSet
from can_flower.messages import Payload
from strategies.continual import ContinualStrategy
from strategies.replay.pool import Pool
from strategies.teacher import keep_teacher, teacher_and


class BufferOptions(ContinualStrategy.Options):
    buffer_size: Count = 1250


class Buffers:
    """After each task it keeps the model as the teacher, and a pool. Sites get the teacher and a buffer."""

    def __init__(self, strategy: ContinualStrategy) -> None:
        self.strategy, self.size = strategy, cast(BufferOptions, strategy.options).buffer_size
        self._opened: Pool | None = None

    @property
    def pool(self) -> Pool:
        state, task = self.strategy.state, self.strategy.task
        if self._opened is None or self._opened.bundle is not state.bundles["pool"]:
            if self.size < task.old_count:
                warn(f"A buffer of {self.size} images cannot show all {task.old_count} old classes.")
            owners = state.values.get("owners", ())
            self._opened = Pool(state.bundles["pool"], task.old_tasks, self.size, self.strategy.compute, owners)
        return self._opened

    def payload(self, budgets: list[int] | None = None) -> Payload:
        """``budgets`` says how many images of each old task the site replays. By default they are even."""
        if not self.strategy.task.old_count:
            return Payload()
        buffer = self.pool.buffer(tuple(budgets or self.pool.budgets()))
        return teacher_and(self.strategy) | Payload(bundles={"buffer": buffer})

    def renew(self, images: ImageSet) -> None:
        """From labelled images of every class so far, the best first."""
        strategy, task = self.strategy, self.strategy.task
        if task.index and any(task.domain_history):
            images, strategy.state.values["owners"] = self.pool.renewed(images, task)
        strategy.state.bundles["pool"], self._opened = images.pack(), None
        keep_teacher(strategy)
