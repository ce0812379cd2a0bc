"""The ``can-flower`` command as a child process, which ends with its parent and tells it why it failed."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import yaml

from can_flower.errors import FederationError, InputError
from can_flower.hosting.processes import end_with_parent

PARENT = "CAN_FLOWER_PARENT"
"""In a child's environment: the parent's process id, and the descriptor of the file for the cause of a failure."""


@contextmanager
def start(arguments: Sequence[str], environment: Mapping[str, str], **options: Any) -> Iterator[subprocess.Popen[Any]]:
    """Run the command during this block, wait for it, and raise its failure. ``options`` are those of ``Popen``.

    The child imports what this process would. An exception in the block stops it as Ctrl-C does.
    """
    command = [sys.executable, "-P", "-m", "server_app", *arguments]
    with TemporaryFile() as failure:
        own = {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            PARENT: f"{os.getpid()} {failure.fileno()}",
        }
        options |= {"env": {**os.environ, **own, **environment}, "pass_fds": [failure.fileno()]}
        with subprocess.Popen(command, stdin=subprocess.DEVNULL, **options) as process:
            try:
                yield process
                process.wait()
            except BaseException:
                process.terminate()
                process.communicate()
                raise
        failure.seek(0)
        cause = failure.read().decode() or f"The run's process ended with the code {process.returncode}."
    if process.returncode:
        raise (InputError if process.returncode == InputError.EXIT_CODE else FederationError)(cause)


def attach_to_parent() -> Callable[[str], object]:
    """If ``start`` made this process, tie it to its parent. Return the function that reports a failure's cause."""
    if PARENT not in os.environ:
        return lambda cause: None
    parent, failure = map(int, os.environ.pop(PARENT).split())
    end_with_parent(parent)
    return lambda cause: os.write(failure, cause.encode(errors="backslashreplace"))


def write_settings(path: Path, values: Mapping[str, Any]) -> None:
    """Write the settings file that a child is started on."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump(values, allow_unicode=True), "utf-8")
