"""The Flower ServerApp, which ``flwr run`` starts in simulation and in deployment."""

import os
import shlex
from contextlib import nullcontext, suppress
from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from can_flower.console import say
from can_flower.errors import FederationError, InputError
from can_flower.hosting.flower.grid import CheckedGrid, HttpGrid
from can_flower.hosting.kit import Kit
from server_app.hosting.control import SERVED
from server_app.hosting.named_grid import NamedGrid
from server_app.hosting.offers import offer_run
from server_app.runs.directory import note_refusal
from server_app.settings.paths import absolute
from server_app.settings.reading import load_settings, parse_overrides
from server_app.training import actions

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    if isinstance(grid, HttpGrid):  # On a stock SuperLink a node's registered name is free text, if it has one.
        grid = NamedGrid(grid) if SERVED in os.environ else CheckedGrid(grid)
    try:
        act(grid, **{key: str(value) for key, value in context.run_config.items()})
    except (InputError, FederationError, OSError) as error:
        # Raising would bury the cause under Flower's traceback, and `flwr run` would still exit with 0.
        with suppress(InputError, OSError):
            if context.run_config["action"] == "run":
                note_refusal(absolute(str(context.run_config["out"]), None, "out"), str(error))
        cause, *details = str(error).splitlines()
        say("\n".join([*details, f"Failed: {cause}"]))


def act(grid: Grid, action: str, config: str, out: str, overrides: str) -> None:
    """Run, resume or extend. Paths must be absolute, since this process has the SuperLink's working directory."""
    try:
        pairs = shlex.split(overrides)
    except ValueError as error:
        raise InputError(f"overrides: {error}.") from None
    if action == "run":
        settings = load_settings(config, pairs)
        path = absolute(out, None, "out") if out else actions.fresh_directory(Path.cwd(), settings)
        actions.run(settings, path, lambda _: nullcontext(grid))
    elif action in ("resume", "extend"):
        carry_on = actions.resume if action == "resume" else actions.extend
        path = absolute(out, None, "out")
        carry_on(path, parse_overrides(pairs, None), lambda _: nullcontext(grid))
    else:
        raise InputError(f"action must be run, resume or extend, not {action!r}.")
    if kit := os.environ.get(SERVED):
        offer_run(Kit.open(Path(kit), server=True), path)
