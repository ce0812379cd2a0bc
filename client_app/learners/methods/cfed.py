"""CFeD at a site: in each round it either learns its own images or reviews the old model on public ones."""

from typing import Literal

from torch import Tensor

from can_flower.data.images import Batch, ImageSet
from can_flower.methods.cfed import ReviewOptions, review_loss
from client_app.learners.base import Job, Learner


class CfedLearner(Learner):
    class Options(Learner.Options, ReviewOptions):
        cross_entropy: Literal["new", "all"] = "all"

    options: Options

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.reviewing = "public" in job.request.bundles
        if self.reviewing:
            self.data = ImageSet.unpack(job.request.bundles["public"], job.compute)

    def loss(self, batch: Batch) -> Tensor:
        if not self.reviewing:
            return super().loss(batch)
        return review_loss(self.model(batch.images), self.frozen("teacher")(batch.images), self.options)
