"""CFeD's distillation loss, which both the sites and the server use."""

from torch import Tensor
from torch.nn import functional

from can_flower.config import Positive, Section, Weight
from can_flower.messages.training import OwnUpdate


class ReviewOptions(Section):
    distillation_weight: Weight = 0.1
    """The weight of distillation."""
    temperature: Positive = 2
    """The temperature of distillation."""


class CfedRound(OwnUpdate):
    """A round's weights, from a site that has either learnt or reviewed. The server may distil from each."""

    may_be_late = False


def review_loss(student: Tensor, teacher: Tensor, options: ReviewOptions) -> Tensor:
    """Return the weighted distillation loss over all classes. Those that the teacher lacks have probability 0."""
    targets = (teacher.float() / options.temperature).softmax(1)
    targets = functional.pad(targets, (0, student.shape[1] - teacher.shape[1]))
    return options.distillation_weight * functional.cross_entropy(student.float() / options.temperature, targets)
