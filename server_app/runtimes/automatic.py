"""The runtime of a simulation for which the user has named none."""

from contextlib import AbstractContextManager

from flwr.serverapp import Grid

from can_flower.training.compute import parallel_sites
from server_app.runtimes import in_process, simulation
from server_app.training.runner import Runner


def open_grid(runner: Runner) -> AbstractContextManager[Grid]:
    """Take Ray, unless the run is too short to repay its start and can use every core without it."""
    settings, compute = runner.settings, runner.compute
    processes = 1 + in_process.helper_count(settings, compute)
    uses_every_core = compute.device.type == "cpu" and processes == parallel_sites(
        settings.training, settings.federation.sites
    )
    has_rounds = runner.trainer.method.round is not None
    return (in_process if uses_every_core and not has_rounds else simulation).open_grid(runner)
