"""``can_flower.run``: a run from a script or a notebook, which leaves the caller's process as it was."""

import json
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import torch

from can_flower.config import Settings
from can_flower.errors import InputError
from can_flower.hosting.processes import PLAIN_OUTPUT
from can_flower.imports import FILE_PREFIX
from server_app.runtimes import child, in_process
from server_app.settings.paths import absolute
from server_app.settings.reading import anchor, build, flatten, read_layers
from server_app.training import actions

RUNTIMES = ("ray", "in-process")
MAX_NESTING = 8

_one_at_a_time = threading.Lock()
"""Runs in this process share torch's generator and thread count."""


def run(
    config: str | os.PathLike[str],
    overrides: Mapping[str, Any] | None,
    out: str | os.PathLike[str] | None,
    runtime: str,
) -> dict[str, Any]:
    """Do the work of ``can_flower.run``, which describes the arguments."""
    if runtime not in RUNTIMES:
        raise InputError(f"runtime must be {' or '.join(map(repr, RUNTIMES))}, not {runtime!r}.")
    if not isinstance(config, str | os.PathLike):
        raise InputError("config must be a preset's name or a file. A dict of settings goes in overrides.")
    if not isinstance(overrides, Mapping | None):
        raise InputError("overrides must be a dict, such as {'method.name': 'lwf'}.")
    here = Path.cwd()
    layer = {key: _as_yaml_value(value, key) for key, value in flatten(overrides or {}, "overrides").items()}
    with _one_at_a_time:
        for name in [name for name in list(sys.modules) if name.startswith(FILE_PREFIX)]:
            del sys.modules[name]  # A user's method or backbone may have been edited since the last call.
        settings = build([*read_layers(os.fspath(config), here), anchor(layer, here)])
        path = actions.fresh_directory(here, settings) if out is None else absolute(os.fspath(out), here, "out")
        if runtime == "in-process":
            with _torch_state_restored():
                actions.run(settings, path, in_process.open_grid)
    if runtime == "ray":
        _run_in_child(settings, path)
    return json.loads((path / "results.json").read_bytes())


def _as_yaml_value(value: Any, key: str, depth: int = 0) -> Any:
    """Convert a value to what the YAML reader would give, so that the class 3 is the class "3" as in a file."""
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
    if isinstance(value, list | tuple | range | np.ndarray) and depth < MAX_NESTING:
        return [_as_yaml_value(each, key, depth + 1) for each in value]
    if isinstance(value, Mapping) and depth < MAX_NESTING:
        return {str(name): _as_yaml_value(each, key, depth + 1) for name, each in value.items()}
    raise InputError(f"{key} takes text, numbers, paths, None or lists of them, not this {type(value).__name__}.")


@contextmanager
def _torch_state_restored() -> Iterator[None]:
    """Put torch's thread count, random state and precisions back after the block.

    Only torch's newer flags can always be read. The older ones are set to agree, since torch refuses a mixture.
    """
    backends, threads = torch.backends, torch.get_num_threads()
    cudnn: Any = backends.cudnn
    operations: list[Any] = [backends.cuda.matmul, backends.mkldnn.matmul, cudnn.conv, cudnn.rnn]  # type: ignore[attr-defined]
    precisions, benchmark = [each.fp32_precision for each in operations], cudnn.benchmark
    on_gpu, on_cpu, convolutions, _ = precisions
    try:
        with in_process.forked_generators(), torch.enable_grad():
            yield
    finally:
        torch.set_num_threads(threads)
        torch.set_float32_matmul_precision("medium" if on_cpu == "bf16" else "high" if on_gpu == "tf32" else "highest")
        cudnn.allow_tf32, cudnn.benchmark = convolutions == "tf32", benchmark
        for operation, precision in zip(operations, precisions, strict=True):
            operation.fp32_precision = precision


def _run_in_child(settings: Settings, path: Path) -> None:
    """Run on Ray in a child process, and pass its output on.

    Ray takes over signal handlers and hooks, and cannot be stopped half-way from another thread. The caller may also
    have a Ray running, or have imported Ray or Flower before our offline switches were set.
    """
    output: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with tempfile.TemporaryDirectory(prefix="can-flower-") as folder:
        config = Path(folder, "settings.yaml")
        child.write_settings(config, settings.model_dump(mode="json"))
        arguments = ["run", str(config), "--out", str(path)]
        with child.start(arguments, PLAIN_OUTPUT, start_new_session=True, **output) as process:
            assert process.stdout
            for line in process.stdout:
                print(line.decode(errors="replace"), end="", file=sys.stderr, flush=True)
