"""Runs that a benchmark makes once, and finds again when it is repeated."""

import shutil
from collections.abc import Sequence
from pathlib import Path

from server_app.runs.directory import RunDirectory
from server_app.runtimes import in_process
from server_app.settings.reading import load_settings
from server_app.training import actions


def finished_run(path: Path, config: str, overrides: Sequence[str]) -> RunDirectory:
    """Return the run at this path, after making it in-process unless it is there. An unfinished run starts again."""
    if not ((path / "manifest.json").exists() and RunDirectory.open(path).finished):
        shutil.rmtree(path, ignore_errors=True)
        actions.run(load_settings(config, overrides, Path.cwd()), path, in_process.open_grid)
    return RunDirectory.open(path)
