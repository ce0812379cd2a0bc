"""The server's pool of synthetic images, and the replay buffers that it cuts from the pool for the sites."""

from bisect import bisect_right
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain
from typing import cast

import torch
from torch import Tensor

from can_flower.config import Count
from can_flower.console import warn
from can_flower.data.images import ImageSet
from can_flower.data.tasks import Task
from can_flower.messages import Bundle, Payload
from can_flower.replay.budgets import fill_buffer, replay_budgets, take_turns
from can_flower.training.compute import Compute
from strategies.continual import ContinualStrategy
from strategies.teacher import keep_teacher, teacher_and


class BufferOptions(ContinualStrategy.Options):
    """Options of every method that replays a buffer of synthetic images."""

    buffer_size: Count = 1250
    """Synthetic replay images at each site."""


class Pool:
    """Synthetic images of the old tasks, in a queue for each task.

    An image belongs to the task that introduced its class, unless ``owners`` has each image's task.
    """

    def __init__(
        self, bundle: Bundle, old_tasks: Sequence[range], size: int, compute: Compute, owners: Sequence[int] = ()
    ) -> None:
        self.bundle = bundle
        self.buffer_size = size
        self.images = ImageSet.unpack(bundle, compute)
        labels = self.images.labels.tolist()
        self.owners = owners or [bisect_right(old_tasks, label, key=lambda each: each.stop) for label in labels]
        self.queues = []
        for task in range(len(old_tasks)):
            owned = [label if owner == task else -1 for label, owner in zip(labels, self.owners, strict=True)]
            self.queues.append(take_turns(owned, sorted(set(owned) - {-1})))
        self.buffer = lru_cache(maxsize=8)(self._cut)

    def budgets(self, weights: Sequence[float] | None = None) -> list[int]:
        """Split the buffer among the old tasks by weight (Eq. 8), or evenly (Eq. 6). A task with no images gets 0."""
        weights = weights or [1] * len(self.queues)
        present = [weight if queue else 0 for weight, queue in zip(weights, self.queues, strict=True)]
        return replay_budgets(present, buffer_size=self.buffer_size)

    def _cut(self, budgets: tuple[int, ...]) -> Bundle:
        return self.images.subset(fill_buffer(self.queues, budgets)).pack()

    def for_profiling(self) -> tuple[Bundle, Bundle, list[int]]:
        """Return the even buffer, images outside it to measure forgetting on, and how many of those each task has.

        Where the pool is small, the buffer repeats one half of it and leaves the other.
        """
        budgets = self.budgets()
        fronts, probes = [], []
        for queue, budget in zip(self.queues, budgets, strict=True):
            cut = min(budget, (len(queue) + 1) // 2)
            fronts.append(queue[:cut])
            probes.append(queue[cut : cut + self.buffer_size])
        buffer = self.images.subset(fill_buffer(fronts, budgets)).pack()
        probe = self.images.subset([*chain(*probes)]).pack()
        return buffer, probe, list(map(len, probes))

    def renewed(self, fresh: ImageSet, task: Task) -> tuple[ImageSet, list[int]]:
        """Return the pool after a task, and the task that owns each image, for runs with domains.

        A fresh image shows its class as the model last saw it, so it belongs to the last task that had the class.
        The images of earlier tasks with that class stay, up to two buffers' worth for each.
        """
        latest = {task.labels[name]: index for index, names in enumerate(task.history) for name in names}
        labels = self.images.labels.tolist()
        older = [[row for row in rows if latest[labels[row]] != index] for index, rows in enumerate(self.queues)]
        kept = [row for rows in older for row in rows[: 2 * self.buffer_size]]
        owners = [latest[label] for label in fresh.labels.tolist()] + [self.owners[row] for row in kept]
        parts = (fresh, self.images.subset(kept))
        images = torch.cat([part.read(slice(None)) * part.scale + part.offset for part in parts])
        return quantise(images, torch.cat([part.labels for part in parts]), fresh.compute), owners


class Buffers:
    """A strategy's synthetic replay: it keeps a teacher and a pool, and sends sites the teacher and a buffer."""

    def __init__(self, strategy: ContinualStrategy) -> None:
        self.strategy = strategy
        self.size = cast(BufferOptions, strategy.options).buffer_size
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
        """Return the teacher and a buffer with so many images of each old task, by default equally many."""
        if not self.strategy.task.old_count:
            return Payload()
        buffer = self.pool.buffer(tuple(budgets or self.pool.budgets()))
        return teacher_and(self.strategy) | Payload(bundles={"buffer": buffer})

    def renew(self, images: ImageSet) -> None:
        """Make the present model the teacher, and these images the pool. They show every class, the best first."""
        strategy, task = self.strategy, self.strategy.task
        if task.index and any(task.domain_history):
            images, strategy.state.values["owners"] = self.pool.renewed(images, task)
        strategy.state.bundles["pool"] = images.pack()
        self._opened = None
        keep_teacher(strategy)


def quantise(images: Tensor, labels: Tensor, compute: Compute) -> ImageSet:
    """Store channels-last model input in 8 bits that span each channel's own range."""
    low, high = images.flatten(0, 2).aminmax(dim=0)
    scale = ((high - low) / 255).clamp(min=1e-8)
    return ImageSet.of(((images - low) / scale).round().to(torch.uint8), labels, scale, low, compute)
