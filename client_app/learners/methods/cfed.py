"""CFeD at a site: in each round it either learns its own images or reviews the old model on public ones."""

from typing import Literal

from torch import Tensor

from can_flower.data.images import Batch, ImageSet
from can_flower.methods.cfed import ReviewOptions, review_loss
from client_app.learners.base import Learner


class CfedLearner(Learner):
    class Options(Learner.Options, ReviewOptions):
        cross_entropy: Literal["new", "all"] = "all"

    def training_images(self) -> ImageSet:
        public = self.job.request.bundles.get("public")
        return ImageSet.unpack(public, self.job.compute) if public else self.job.data

    def loss(self, batch: Batch) -> Tensor:
        if "public" not in self.job.request.bundles:
            return super().loss(batch)
        return review_loss(self.model(batch.images), self.frozen("teacher")(batch.images), self.options)
