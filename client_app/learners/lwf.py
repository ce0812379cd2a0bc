"""Learning without Forgetting (Li and Hoiem, 2017), in the federated form of TARGET."""

from torch import Tensor

from can_flower.config import Positive, Weight
from can_flower.data.images import Batch
from can_flower.replay.losses import distillation_loss
from client_app.learners.base import Learner


class LwfLearner(Learner):
    class Options(Learner.Options):
        distillation_weight: Weight = 3
        temperature: Positive = 2

    options: Options

    def loss(self, batch: Batch) -> Tensor:
        if not self.task.old_count:
            return super().loss(batch)
        logits, temperature = self.model(batch.images), self.options.temperature
        # LwF's term has no factor T². As a KL it differs by the teacher's entropy, which has no gradient.
        distilled = distillation_loss(logits, self.frozen("teacher")(batch.images), temperature) / temperature**2
        return self.cross_entropy(logits, batch.labels) + self.options.distillation_weight * distilled
