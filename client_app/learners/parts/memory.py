"""The real images that a site keeps from earlier tasks. They are in its state, and in no message."""

from typing import Literal

from torch import Tensor

from can_flower.config import Count
from can_flower.data.images import ImageSet
from can_flower.messages import prefixed
from client_app.learners.base import Learner


class MemoryOptions(Learner.Options):
    cross_entropy: Literal["all"] = "all"
    buffer_size: Count = 300
    """The most real images that a site keeps."""


def with_memory(learner: Learner) -> ImageSet:
    """Return the task's images, followed by the kept ones."""
    job = learner.job
    if "memory/labels" not in job.state:
        return job.data
    pixels = job.state["memory/pixels"]
    labels = job.state["memory/labels"]
    return job.data.joined(ImageSet.of(pixels, labels, job.data.scale, job.data.offset, job.compute))


def remember(learner: Learner, rows: Tensor) -> None:
    """Keep these rows of the learner's images, in this order, and nothing else."""
    kept = learner.data.subset(rows)
    learner.state |= prefixed("memory/", {"pixels": kept.read(slice(None)), "labels": kept.labels})


def remember_best(learner: Learner, scores: Tensor, count: int) -> Tensor:
    """Keep the rows with the highest scores, and return them."""
    rows = scores.argsort(descending=True, stable=True)[:count]
    remember(learner, rows)
    return rows
