"""The ``can-flower`` command in a process of its own, which ends when its parent does, however that ends."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

SECONDS_TO_END = 5
PLAIN_OUTPUT = {"FORCE_COLOR": "", "TTY_COMPATIBLE": "0", "PYTHONIOENCODING": "utf-8"}


def write_settings(path: Path, values: Mapping[str, Any]) -> None:
    """The settings file that a child is started on."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(yaml.safe_dump(values, allow_unicode=True), "utf-8")


def start(
    arguments: Sequence[str],
    environment: Mapping[str, str],
    *,
    module: str = "server_app.runtimes.child",
    **options: Any,
) -> subprocess.Popen[Any]:
    """The child imports what this process would. It stops when its standard input closes, as it does if we die."""
    command = [sys.executable, "-P", "-m", module, *arguments]
    inherited = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    return subprocess.Popen(command, env={**inherited, **environment}, stdin=subprocess.PIPE, **options)


def end_with_parent() -> None:
    """The first thing that a child's module calls."""
    threading.Thread(target=_watch_input, daemon=True).start()


def _watch_input() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(SECONDS_TO_END)
    os._exit(1)


if __name__ == "__main__":
    end_with_parent()
    from server_app.cli.main import main

    main()
