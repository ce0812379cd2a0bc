"""Keeps a host's processes running, and leaves none behind, however the command ends."""

import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.process import BaseProcess

from can_flower.console import say, warn
from can_flower.errors import InputError
from can_flower.hosting.kit import LOOPBACK
from can_flower.hosting.processes import end_with_parent

Service = Callable[[int], None]
"""A function that runs for ever. Its argument is how often it was started before."""

SECONDS_TO_END = 5
LONGEST_PAUSE = 10


def bypass_proxies_for_this_host() -> None:
    """Add loopback to ``no_proxy``, for this process and those that it starts."""
    listed = os.environ.get("no_proxy", os.environ.get("NO_PROXY", ""))
    if listed != "*":
        os.environ["no_proxy"] = f"{listed},{LOOPBACK},localhost".lstrip(",")


def supervise(services: Mapping[str, Service]) -> None:
    """Run the services until Ctrl-C. When one ends, all start again, unless its cause was an ``InputError``."""
    bypass_proxies_for_this_host()
    context = multiprocessing.get_context("fork")
    starts, pause = 0, 0.0
    causes = context.SimpleQueue()
    with suppress(KeyboardInterrupt):
        while True:
            started = time.monotonic()
            running: list[BaseProcess] = []
            try:
                for name, service in services.items():
                    running.append(
                        context.Process(target=_run_service, args=(service, starts, os.getpid(), causes.put), name=name)
                    )
                    running[-1].start()
                while not (ended := [each for each in running if each.exitcode is not None]):
                    time.sleep(0.2)
            finally:
                _end(running)
            if not causes.empty():
                raise InputError(causes.get())
            starts += 1
            pause = 0.5 if time.monotonic() - started > 2 * LONGEST_PAUSE else min(pause + 1, LONGEST_PAUSE)
            code = ended[0].exitcode or 0
            how = f" ({signal.strsignal(-code)})" if code < 0 else ""
            warn(f"The {ended[0].name} stopped{how}, and is started again.")
            time.sleep(pause)
    say("Stopped.")


def _run_service(service: Service, starts: int, parent: int, report: Callable[[str], None]) -> None:
    """Run a service as the leader of a process group, so that the processes which it starts end with it."""
    end_with_parent(parent, new_session=True)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    try:
        service(starts)
    except InputError as error:
        report(str(error)[:4000])  # More might fill the pipe, which is read only after this process has ended.
        sys.exit(InputError.EXIT_CODE)


def _end(processes: list[BaseProcess]) -> None:
    """Ask each process's group to end, and then kill what is left of it."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        groups = [each.pid for each in processes if each.pid]
        for group in groups:
            with suppress(ProcessLookupError):
                os.killpg(group, number)
        end = time.monotonic() + SECONDS_TO_END
        while any(each.is_alive() for each in processes) and time.monotonic() < end:
            time.sleep(0.05)
