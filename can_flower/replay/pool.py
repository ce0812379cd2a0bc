"""The server's synthetic images, and the buffers that are cut from them."""

from collections.abc import Sequence
from functools import lru_cache

from can_flower.compute import Compute
from can_flower.data.images import ImageSet
from can_flower.messages import Bundle
from can_flower.replay.budgets import fill_buffer, replay_budgets, take_turns


class Pool:
    def __init__(self, bundle: Bundle, old_tasks: Sequence[range], buffer_size: int, compute: Compute) -> None:
        self.bundle, self.buffer_size = bundle, buffer_size
        self.images = ImageSet.unpack(bundle, compute)
        labels = self.images.labels.tolist()
        self.queues = [take_turns(labels, classes) for classes in old_tasks]
        self._buffer = lru_cache(maxsize=8)(self._cut)

    def budgets(self, weights: Sequence[float] | None = None) -> list[int]:
        """Eq. 8, or without weights the even split of Eq. 6. A task with no images here gets nothing."""
        weights = weights or [1] * len(self.queues)
        shares = [weight if queue else 0 for weight, queue in zip(weights, self.queues, strict=True)]
        return replay_budgets(shares, buffer_size=self.buffer_size)

    def buffer(self, budgets: Sequence[int]) -> Bundle:
        return self._buffer(tuple(budgets))

    def _cut(self, budgets: tuple[int, ...]) -> Bundle:
        return self.images.subset(fill_buffer(self.queues, budgets)).pack()

    def for_profiling(self) -> tuple[Bundle, Bundle]:
        """The even buffer, and images outside it to measure forgetting on.

        Where the pool is small, the buffer repeats one half of it and leaves the other.
        """
        budgets, fronts, probe = self.budgets(), [], []
        for queue, budget in zip(self.queues, budgets, strict=True):
            cut = min(budget, (len(queue) + 1) // 2)
            fronts.append(queue[:cut])
            probe += queue[cut : cut + self.buffer_size]
        return self.images.subset(fill_buffer(fronts, budgets)).pack(), self.images.subset(probe).pack()
