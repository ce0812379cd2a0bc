"""Flower's simulation engine, with its Grid in the caller's hands."""

import logging
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from typing import Any

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.simulation import run_simulation

from can_flower.errors import FederationError


@contextmanager
def simulated_grid(client: ClientApp, nodes: int, gpus: float) -> Iterator[Grid]:
    """Start a simulation on a Ray that is already running, without Flower's own log, and yield its Grid.

    Flower would run the server in a new thread. That gives OpenMP a second team of threads, more than there are cores,
    and then every team sleeps between operations. So that thread only hands its Grid to the caller.
    """
    logging.getLogger("flwr").setLevel(logging.CRITICAL)
    server = ServerApp()
    opened = Future[Any]()
    closed = threading.Event()

    @server.main()
    def hand_over(grid: Grid, context: Context) -> None:
        opened.set_result(grid)
        closed.wait()

    resources: Any = {"client_resources": {"num_cpus": 1, "num_gpus": gpus}}
    engine = ThreadPoolExecutor(1).submit(run_simulation, server, client, nodes, backend_config=resources)
    try:
        wait([opened, engine], return_when=FIRST_COMPLETED)
        _require_running(engine)
        yield _watched(opened.result(), engine)
    except Exception:  # Not Ctrl-C, which need not wait for the engine to wind down.
        closed.set()
        wait([engine])
        raise
    finally:
        closed.set()
    wait([engine])


def _watched(grid: Any, engine: Future[Any]) -> Grid:
    """Make the Grid raise once the engine has stopped, where it would otherwise wait for replies that never come."""
    pull = grid.pull_messages

    def pull_messages(identifiers: Iterable[str]) -> Iterable[Message]:
        _require_running(engine)
        return pull(identifiers)

    grid.pull_messages = pull_messages
    return grid


def _require_running(engine: Future[Any]) -> None:
    if engine.done():
        cause = engine.exception()
        while cause and cause.__cause__:
            cause = cause.__cause__
        raise FederationError(f"Flower's simulation stopped: {cause or 'it ended before the run did'}")
