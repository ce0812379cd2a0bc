"""Flower's simulation engine, with its Grid in the caller's hands."""

import logging
import threading
from collections.abc import Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, Queue
from typing import Any

from flwr.app import Context, Message
from flwr.clientapp import ClientApp
from flwr.server.superlink.fleet.vce import vce_api
from flwr.serverapp import Grid, ServerApp
from flwr.simulation import run_simulation

from can_flower.errors import FederationError
from can_flower.hosting.flower import Patch

QUEUE_MESSAGES = Patch(vce_api, "add_messages_to_queue")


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
    pushed = Queue[int]()

    @server.main()
    def hand_over(grid: Grid, context: Context) -> None:
        opened.set_result(grid)
        closed.wait()

    resources: Any = {"client_resources": {"num_cpus": 1, "num_gpus": gpus}}
    QUEUE_MESSAGES.apply(partial(_queue_messages, pushed))
    engine = ThreadPoolExecutor(1).submit(run_simulation, server, client, nodes, backend_config=resources)
    try:
        wait([opened, engine], return_when=FIRST_COMPLETED)
        _require_running(engine)
        yield _watched(opened.result(), pushed, engine)
    except Exception:  # Not Ctrl-C, which need not wait for the engine to wind down.
        closed.set()
        wait([engine])
        raise
    finally:
        closed.set()
    wait([engine])


def _watched(grid: Any, pushed: Queue[int], engine: Future[Any]) -> Grid:
    """Make the Grid announce each message's node in ``pushed``, and raise once the engine has stopped."""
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


def _queue_messages(pushed: Queue[int], state: Any, work: Queue[Message], nodes: object, stop: threading.Event) -> None:
    """Hand messages to the actors at once, in the order of their sending. Flower would look ten times a second."""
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
