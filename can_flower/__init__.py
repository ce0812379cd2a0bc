"""What the server and the sites both stand on. docs/architecture.md names the public parts."""

from __future__ import annotations

from typing import TYPE_CHECKING

from can_flower import offline

if TYPE_CHECKING:
    from os import PathLike

    from can_flower.predictor import Predictor

__all__ = ["load_model"]

# Flower and Ray read these switches when they are imported.
offline.switch_off()


def load_model(directory: str | PathLike[str], device: str = "cpu", backbone: str | None = None) -> Predictor:
    """Open a run's model, as it stood after the last finished task.

    A model on a user's own backbone needs ``backbone="FILE.py:FUNCTION"``.
    """
    from can_flower.predictor import Predictor  # Sites import this package without paying for torch.

    return Predictor.load(directory, device, backbone)
