"""Learning without Forgetting (Li and Hoiem, 2017), in the federated form of TARGET."""

from torch import Tensor

from can_flower.config import Positive, Weight
from can_flower.data.images import Batch
from can_flower.replay.losses import soft_cross_entropy
from client_app.learners.base import Learner


class LwfLearner(Learner):
    class Options(Learner.Options):
        distillation_weight: Weight = 3
        """The weight of distillation."""
        temperature: Positive = 2
        """The temperature of distillation."""

    def loss(self, batch: Batch) -> Tensor:
        if not self.task.old_count:
            return super().loss(batch)
        logits = self.model(batch.images)
        distilled = soft_cross_entropy(logits, self.frozen("teacher")(batch.images), self.options.temperature)
        return self.cross_entropy(logits, batch.labels) + self.options.distillation_weight * distilled
