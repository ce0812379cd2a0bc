"""Starting child processes that end with their parent. This imports little, so that a child can call it first."""

import os
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

SECONDS_BETWEEN_CHECKS = 0.2
PLAIN_OUTPUT = {"FORCE_COLOR": "", "TTY_COMPATIBLE": "0", "PYTHONIOENCODING": "utf-8"}
"""The environment of a child that must draw no colours or progress bars."""


def end_with_parent(parent: int, new_session: bool = False) -> None:
    """Kill this process once its parent, whose id is ``parent``, has ended in any way.

    In a new session it is out of reach of the terminal's Ctrl-C, and the processes that it starts are killed with it.
    """
    if new_session:
        os.setsid()

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(SECONDS_BETWEEN_CHECKS)
        kill = os.killpg if os.getpgrp() == os.getpid() else os.kill
        kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for the processes that a library starts in this block, and then put all back."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
