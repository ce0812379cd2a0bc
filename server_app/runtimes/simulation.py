"""The Ray runtime: Flower's simulation engine on a private Ray, with loopback only."""

import logging
import math
import os
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from flwr.serverapp import Grid

from can_flower import offline
from can_flower.config import Settings
from can_flower.console import say
from can_flower.hosting.flower.simulation import simulated_grid
from can_flower.hosting.processes import environment
from can_flower.models.classifier import Classifier
from can_flower.training.compute import parallel_sites
from client_app.app import app
from server_app.training.memory import site_gpu_bytes
from server_app.training.runner import Runner

QUIET_RAY: dict[str, Any] = {"include_dashboard": False, "log_to_driver": False, "logging_level": logging.ERROR}
MAX_ACTORS_PER_GPU = 5
"""Processes take turns on a GPU. A few fill the gaps between each other's launches, and more only take memory."""
SERVER_MEMORY_IN_SITES = 2
"""Synthesis runs several networks at once, so the server is left as much memory as this many sites take."""


@contextmanager
def open_grid(runner: Runner) -> Iterator[Grid]:
    """Start Ray, and yield the Grid of a simulation on it. Ray ends with this process."""
    import ray

    settings, device = runner.settings, runner.compute.device
    on_terminate = signal.getsignal(signal.SIGTERM)
    actors, gpus = actors_and_gpus(settings, runner.model, device)
    if device.type == "cuda":
        runner.compute.empty_cache()
        say(f"Processes that play the sites: {actors}, on {f'{gpus} GPUs' if gpus > 1 else device}.")
    with tempfile.TemporaryDirectory(prefix="can-flower-") as home:
        inherited = {"PYTHONPATH": os.pathsep.join(sys.path), "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
        with environment(offline.quiet_home(Path(home)) | inherited):
            ray.init("local", num_cpus=actors, num_gpus=gpus, **QUIET_RAY)
        signal.signal(signal.SIGTERM, on_terminate)  # Ray has put in its own.
        with simulated_grid(app, settings.federation.sites, gpu_share(actors, gpus)) as grid:
            yield grid


def gpu_share(actors: int, gpus: int) -> float:
    """Return the fraction of a GPU that lets the actors spread evenly. Ray counts in ten-thousandths."""
    return math.floor(10_000 / math.ceil(actors / gpus)) / 10_000 if gpus else 0


def actors_and_gpus(settings: Settings, model: Classifier, device: torch.device) -> tuple[int, int]:
    """Return how many processes play the sites, and how many GPUs Ray deals out to them.

    With ``cuda:N`` Ray deals out none. It then hides none either, so that N is the same GPU in every process.
    """
    actors = parallel_sites(settings.training, settings.federation.sites)
    if device.type != "cuda":
        return actors, 0
    gpus = 0 if ":" in settings.training.device else torch.cuda.device_count()
    needed = site_gpu_bytes(settings, model)
    free = min(torch.cuda.mem_get_info(index)[0] for index in range(gpus) or [device.index])
    on_each = max(1, min(MAX_ACTORS_PER_GPU, free // needed - SERVER_MEMORY_IN_SITES))
    return min(actors, on_each * max(1, gpus)), gpus
