"""Flower's simulation engine on a private Ray, with loopback only."""

import logging
import math
import os
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from can_flower import internals, offline
from can_flower.compute import available_cores, thread_count
from can_flower.errors import FederationError, InputError
from client_app.app import app
from server_app.runner import Runner

QUIET_RAY: dict[str, Any] = {"include_dashboard": False, "log_to_driver": False, "logging_level": logging.ERROR}


def gpu_share(actors: int, gpus: int) -> float:
    """The fraction of a GPU that lets the actors spread evenly. Ray counts in ten-thousandths."""
    return math.floor(10_000 / math.ceil(actors / gpus)) / 10_000 if gpus else 0


def launch(runner: Runner) -> None:
    import ray

    settings, device = runner.settings, runner.compute.device
    if device.index:
        raise InputError(f"Ray chooses each site's GPU. In place of {device}, set CUDA_VISIBLE_DEVICES={device.index}.")
    sites, on_terminate = settings.federation.sites, signal.getsignal(signal.SIGTERM)
    actors = max(1, min(sites, available_cores() // thread_count(settings.training, sites)))
    gpus = torch.cuda.device_count() if device.type == "cuda" else 0
    server, finished = ServerApp(), []

    @server.main()
    def drive(grid: Grid, context: Context) -> None:
        runner.drive(grid)
        finished.append(True)

    with tempfile.TemporaryDirectory(prefix="can-flower-") as home:
        inherited = {"PYTHONPATH": os.pathsep.join(sys.path), "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
        with patch.dict(os.environ, offline.quiet_home(Path(home)) | inherited):
            ray.init("local", num_cpus=actors, num_gpus=gpus, **QUIET_RAY)
        signal.signal(signal.SIGTERM, on_terminate)  # Ray has put in its own.
        # The engine gets a thread of its own, so that Ctrl-C need not wait for it to wind down.
        engine = ThreadPoolExecutor(max_workers=1)
        try:
            engine.submit(internals.simulate, server, app, sites, gpu_share(actors, gpus)).result()
        except RuntimeError as error:
            if error.__cause__ is None:
                raise
            raise FederationError(f"Flower's simulation stopped: {error.__cause__.__cause__ or error}") from None
    if not finished:
        raise FederationError("Flower's simulation ended before the run did.")
