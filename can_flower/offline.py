"""Switches that stop Flower and Ray from connecting to anything outside the federation."""

import os
from pathlib import Path

SWITCHES = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


def switch_off() -> None:
    os.environ.update(SWITCHES)


def quiet_home(directory: Path) -> dict[str, str]:
    """Make ``directory`` a home for Ray, and return the environment that selects it.

    Ray probes cloud metadata addresses unless ``~/ray_bootstrap_config.yaml`` exists.
    What Python and the model caches keep in the real home stays where it is.
    """
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "ray_bootstrap_config.yaml").write_text("{}\n")
    kept = {"PYTHONUSERBASE": ".local", "XDG_CACHE_HOME": ".cache", "FLWR_HOME": ".flwr"}
    places = {name: os.environ.get(name, str(Path.home() / folder)) for name, folder in kept.items()}
    return {**SWITCHES, **places, "HOME": str(directory)}
