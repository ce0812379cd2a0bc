"""Processes that play sites beside the server's own, so that an in-process run uses every core."""

import multiprocessing
import os
import sys
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from flwr.app import Context, Message, RecordDict

from can_flower.hosting import flower
from can_flower.hosting.processes import PLAIN_OUTPUT, end_with_parent, environment
from client_app.app import app


class Helper:
    """One process, in a pool of its own so that its death stops no other. ``ready`` is done once it has torch."""

    def __init__(self) -> None:
        with environment(PLAIN_OUTPUT | {"PYTHONSAFEPATH": "1"}), _main_module_hidden():
            spawn = multiprocessing.get_context("spawn")  # OpenMP's threads do not survive a fork.
            self._pool = ProcessPoolExecutor(1, spawn, initializer=end_with_parent, initargs=(os.getpid(), True))
            self.ready = self._pool.submit(_load_site_code)
        (self.process,) = self._pool._processes.values()
        # While this end is open, the pool waits for ever for the rest of a reply whose process was killed.
        self._pool._result_queue._writer.close()  # type: ignore[attr-defined]

    def submit(self, message: Message, node_config: dict[str, Any]) -> Future[Message]:
        """Start work on a message. If the process has died, the future fails."""
        try:
            return self._pool.submit(_answer, message, node_config)
        except BrokenProcessPool as error:
            failed = Future[Message]()
            failed.set_exception(error)
            return failed

    def stop(self) -> None:
        """End the process at once, whatever it is doing."""
        self.process.kill()
        self._pool.shutdown()


@contextmanager
def _main_module_hidden() -> Iterator[None]:
    """Keep a new process from running the user's script again, which may call ``can_flower.run`` at its top level."""
    main = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _load_site_code() -> None:
    import client_app.dispatch  # noqa: F401

    flower.allow_messages()


def _answer(message: Message, node_config: dict[str, Any]) -> Message:
    return app(message, Context(1, message.metadata.dst_node_id, node_config, RecordDict(), {}))
