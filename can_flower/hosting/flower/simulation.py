"""Flower's simulation engine, with its Grid in the caller's hands."""

import logging
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, Queue
from typing import Any
from unittest.mock import patch

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp

from can_flower.errors import FederationError


@contextmanager
def simulated_grid(client: ClientApp, nodes: int, gpus: float) -> Iterator[Grid]:
    """On a Ray that is already running, and without Flower's own log.

    Flower would run the server in a new thread. That gives OpenMP a second team of threads, more than there are cores,
    and then every team sleeps between operations. So that thread only lends its Grid to the caller.
    """
    from flwr.server.superlink.fleet.vce import vce_api
    from flwr.simulation import run_simulation

    logging.getLogger("flwr").setLevel(logging.CRITICAL)
    server, lent, returned, pushed = ServerApp(), Future[Any](), threading.Event(), Queue[int]()

    @server.main()
    def lend(grid: Grid, context: Context) -> None:
        lent.set_result(grid)
        returned.wait()

    resources: Any = {"client_resources": {"num_cpus": 1, "num_gpus": gpus}}
    with patch.object(vce_api, "add_messages_to_queue", partial(_pass_on, pushed)):
        engine = ThreadPoolExecutor(1).submit(run_simulation, server, client, nodes, backend_config=resources)
        try:
            wait([lent, engine], return_when=FIRST_COMPLETED)
            _require_running(engine)
            yield _watched(lent.result(), pushed, engine)
        except Exception:  # Not Ctrl-C, which need not wait for the engine to wind down.
            returned.set()
            wait([engine])
            raise
        finally:
            returned.set()
        wait([engine])


def _watched(grid: Any, pushed: Queue[int], engine: Future[Any]) -> Grid:
    push, pull = grid.push_messages, grid.pull_messages

    def push_messages(messages: Iterable[Message]) -> Iterable[str]:
        identifiers = push(messages := list(messages))
        for message in messages:
            pushed.put(message.metadata.dst_node_id)
        return identifiers

    def pull_messages(identifiers: Iterable[str]) -> Iterable[Message]:
        _require_running(engine)
        return pull(identifiers)

    grid.push_messages, grid.pull_messages = push_messages, pull_messages
    return grid


def _pass_on(pushed: Queue[int], state: Any, work: Queue[Message], nodes: object, stop: threading.Event) -> None:
    """Messages reach the actors at once, in the order of their sending. Flower would look ten times a second."""
    while not stop.is_set():
        with suppress(Empty):
            for message in state.get_message_ins(node_id=pushed.get(timeout=0.1), limit=1):
                work.put(message)


def _require_running(engine: Future[Any]) -> None:
    if engine.done():
        cause = engine.exception()
        while cause and cause.__cause__:
            cause = cause.__cause__
        raise FederationError(f"Flower's simulation stopped: {cause or 'it ended before the run did'}")
