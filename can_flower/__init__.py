"""What the server and the sites both stand on. docs/architecture.md names the public parts."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from can_flower import offline

if TYPE_CHECKING:
    from collections.abc import Mapping
    from os import PathLike

    from can_flower.models.predictor import Predictor

__all__ = ["load_model", "run"]

# Flower and Ray read these switches when they are imported.
offline.switch_off()


def load_model(directory: str | PathLike[str], device: str = "cpu", backbone: str | None = None) -> Predictor:
    """Open a run's model, as it stood after the last finished task.

    A model on a user's own backbone needs ``backbone="FILE.py:FUNCTION"``.
    """
    from can_flower.models.predictor import Predictor  # Sites import this package without paying for torch.

    return Predictor.load(directory, device, backbone)


def run(
    config: str | PathLike[str],
    overrides: Mapping[str, Any] | None = None,
    *,
    out: str | PathLike[str] | None = None,
    runtime: str = "ray",
) -> dict[str, Any]:
    """Train from a preset or a settings file, as ``can-flower run`` does, and return what ``results.json`` holds.

    ``overrides`` is a dict such as ``{"method.name": "lwf"}``, and ``runtime`` is ``"ray"`` or ``"in-process"``.
    Bad input raises ``can_flower.errors.InputError``, and a run that cannot go on raises ``FederationError``.
    """
    from server_app.cli import scripting  # The one import that goes against the layers.

    return scripting.run(config, overrides, out, runtime)
