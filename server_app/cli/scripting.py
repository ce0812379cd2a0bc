"""``can_flower.run``: a run from a script or a notebook, which leaves the caller's process as it was."""

import json
import os
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch

from can_flower.config import Settings
from can_flower.errors import FederationError, InputError
from can_flower.imports import FILE_PREFIX
from server_app.runtimes import child, in_process
from server_app.settings.reading import absolute, anchor, build, flatten, read_layers
from server_app.training import actions

RUNTIMES = ("ray", "in-process")
DEEPEST = 8

_one_at_a_time = threading.Lock()
"""Runs in this process share torch's generator and thread count."""


def run(
    config: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None,
    out: str | os.PathLike[str] | None,
    runtime: str,
) -> dict[str, Any]:
    if runtime not in RUNTIMES:
        raise InputError(f"runtime must be {' or '.join(map(repr, RUNTIMES))}, not {runtime!r}.")
    if not isinstance(config, str | os.PathLike):
        raise InputError("config must be a preset's name or a file. A dict of settings goes in overrides.")
    if not isinstance(overrides, Mapping | None):
        raise InputError("overrides must be a dict, such as {'method.name': 'lwf'}.")
    here = Path.cwd()
    layer = {key: _as_typed(value, key) for key, value in flatten(overrides or {}, "overrides").items()}
    with _one_at_a_time:
        for name in [name for name in list(sys.modules) if name.startswith(FILE_PREFIX)]:
            del sys.modules[name]  # A user's method or backbone may have been edited since the last call.
        settings = build([*read_layers(os.fspath(config), here), anchor(layer, here)])
        path = actions.fresh_directory(here, settings) if out is None else absolute(os.fspath(out), here, "out")
        if runtime == "in-process":
            with _torch_as_it_was():
                actions.run(settings, path, in_process.open_grid)
    if runtime == "ray":
        _run_apart(settings, path)
    return json.loads((path / "results.json").read_bytes())


def _as_typed(value: Any, key: str, depth: int = 0) -> Any:
    """As the YAML reader would give it, so that it means what it means in a file: the class 3 is the class "3"."""
    if value is None:
        return None
    if isinstance(value, np.ndarray) and not value.ndim:
        value = value[()]
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, str | Real):
        return str(value)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, list | tuple | range | np.ndarray) and depth < DEEPEST:
        return [_as_typed(each, key, depth + 1) for each in value]
    if isinstance(value, Mapping) and depth < DEEPEST:
        return {str(name): _as_typed(each, key, depth + 1) for name, each in value.items()}
    raise InputError(f"{key} takes text, numbers, paths, None or lists of them, not this {type(value).__name__}.")


@contextmanager
def _torch_as_it_was() -> Iterator[None]:
    threads, matmul, cudnn = torch.get_num_threads(), torch.backends.cuda.matmul, torch.backends.cudnn
    flags = matmul.allow_tf32, cudnn.allow_tf32, cudnn.benchmark
    try:
        with in_process.forked_generators(), torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(threads)
        if flags != (matmul.allow_tf32, cudnn.allow_tf32, cudnn.benchmark):
            matmul.allow_tf32, cudnn.allow_tf32, cudnn.benchmark = flags


def _run_apart(settings: Settings, path: Path) -> None:
    """Ray gets a process of its own.

    It takes over signal handlers and hooks, and cannot be stopped half-way from another thread. The caller may also
    have a Ray running, or have imported Ray or Flower before our offline switches were set.
    """
    last: deque[str] = deque(maxlen=100)
    with tempfile.TemporaryDirectory(prefix="can-flower-") as folder:
        child.write_settings(config := Path(folder, "settings.yaml"), settings.model_dump(mode="json"))
        arguments = ["run", str(config), "--out", str(path)]
        pipe: dict[str, Any] = {
            "stdout": subprocess.PIPE,
            "stderr": subprocess.STDOUT,
            "encoding": "utf-8",
            "errors": "replace",
        }
        with child.start(arguments, child.PLAIN_OUTPUT, start_new_session=True, **pipe) as process:
            assert process.stdin and process.stdout
            try:
                for line in process.stdout:
                    last.append(line)
                    print(line, end="", file=sys.stderr, flush=True)
                process.wait()
            except BaseException:
                process.communicate()  # This closes its input, which stops it, and waits until it has.
                raise
    if process.returncode:
        _, found, cause = "".join(["\n", *last]).rpartition("\nError: ")
        if not found:
            cause = f"The run in {path} ended with the code {process.returncode}.\n{''.join(list(last)[-1:])}"
        raise (InputError if process.returncode == 2 else FederationError)(cause.strip())
