"""The real images that a site keeps from earlier tasks. They are in its state, and in no message."""

from torch import Tensor

from can_flower.config import Count
from can_flower.data.images import ImageSet
from can_flower.messages import prefixed
from client_app.learners.base import Job, Learner


class MemoryLearner(Learner):
    """``data`` has the task's images, and then the kept ones. Cross-entropy spans all logits."""

    class Options(Learner.Options):
        buffer_size: Count = 300

    options: Options

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.options = self.options.model_copy(update={"cross_entropy": "all"})
        if "memory/labels" in self.state:
            pixels, labels = self.state["memory/pixels"], self.state["memory/labels"]
            self.data = self.data.joined(ImageSet.of(pixels, labels, self.data.scale, self.data.offset, job.compute))

    def remember(self, rows: Tensor) -> None:
        """Keep these rows of ``data``, in this order, and nothing else."""
        kept = self.data.subset(rows)
        self.state |= prefixed("memory/", {"pixels": kept.read(slice(None)), "labels": kept.labels})

    def remember_best(self, scores: Tensor) -> Tensor:
        """Keep the rows with the highest scores, up to the budget, and return them."""
        rows = scores.argsort(descending=True, stable=True)[: self.options.buffer_size]
        self.remember(rows)
        return rows
