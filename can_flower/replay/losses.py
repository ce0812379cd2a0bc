"""The losses of synthesis and of replay."""

import math

from torch import Tensor
from torch.nn import functional


def kl_divergence(first: Tensor, second: Tensor, temperature: float = 1) -> Tensor:
    """KL(softmax(first / T) ‖ softmax(second / T)) for each row of logits."""
    log_first = functional.log_softmax(first.float() / temperature, dim=1)
    return (log_first.exp() * (log_first - functional.log_softmax(second.float() / temperature, dim=1))).sum(1)


def distillation_loss(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """Mean T²·KL(teacher ‖ student), over the classes that the teacher knows."""
    return temperature**2 * kl_divergence(teacher, student[:, : teacher.shape[1]], temperature).mean()


def soft_cross_entropy(student: Tensor, teacher: Tensor, temperature: float) -> Tensor:
    """Mean KL(teacher ‖ student) with no factor T². It has the gradient of LwF's distillation loss, KD_T."""
    return distillation_loss(student, teacher, temperature) / temperature**2


def adversarial_loss(teacher_logits: Tensor, student_logits: Tensor) -> Tensor:
    """L_adv of TARGET and LANDER: reward divergence on images where both give the same class."""
    return gap_loss(teacher_logits, student_logits, student_logits.argmax(1))


def gap_loss(reference_logits: Tensor, server_logits: Tensor, labels: Tensor) -> Tensor:
    """Reward disagreement with the server on images that the reference model gets right (CAN, Eq. 4)."""
    return -((reference_logits.argmax(1) == labels) * kl_divergence(reference_logits, server_logits)).mean()


def replay_loss(new: Tensor, previous: Tensor, weights: tuple[float, float]) -> Tensor:
    """α_new·CE + α_pre·KL (CAN, Eq. 9)."""
    return weights[0] * new + weights[1] * previous


def loss_weights(old: int, count: int, *, alpha_current: float, alpha_base: float) -> tuple[float, float]:
    """α_new and α_pre for ``old`` earlier classes and n = ``count`` (CAN, Eqs. 13 and 14)."""
    kappa = math.log2(count / 2 + 1)
    delta = math.sqrt(old / count)
    return alpha_current * (1 + 1 / kappa) / delta, alpha_base * kappa * delta
