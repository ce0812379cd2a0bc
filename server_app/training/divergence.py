"""Noticing that training has diverged, and naming the setting to lower."""

from can_flower.config import Settings
from can_flower.errors import InputError
from can_flower.messages import Tensors
from strategies.federation.attempt import DeadEndError, DivergedError

LARGEST_LOSS = 50
LARGEST_WEIGHT = 20
"""Guessing among 10,000 classes costs 9, and a sound head's weights stay near 1. A method's own loss may be large,
so both must be passed."""


def require_converging(weights: Tensors, loss: float, settings: Settings, place: str) -> None:
    if loss > LARGEST_LOSS and weights["head.weight"].abs().max() > LARGEST_WEIGHT:
        raise InputError(f"Training diverged in {place}, with a loss of {loss:.3g}. {_advice(settings)}")


def explained(error: DivergedError, settings: Settings) -> DeadEndError:
    """Return the error of a missed quorum, with its likely cause."""
    return DeadEndError(f"{error}\nTraining seems to have diverged. {_advice(settings)}")


def _advice(settings: Settings) -> str:
    rates = [f"training.lr (now {settings.training.lr:g})"]
    if "adam_lr" in settings.method:
        rates.append(f"method.adam_lr (now {settings.method['adam_lr']:g})")
    return f"Start again with a lower {' or '.join(rates)}."
