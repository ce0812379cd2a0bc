"""What each command does. Each imports what it needs, so that ``--help`` is quick."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from server_app.methods import METHODS
from server_app.settings import absolute, load_settings, parse_overrides

if TYPE_CHECKING:
    from server_app.actions import Launch

Handler = Callable[[Namespace], None]


def run(arguments: Namespace) -> None:
    """Train, in a new run directory."""
    config, overrides = arguments.config, arguments.overrides
    if "=" in config and not Path(config).is_file():
        config, overrides = "demo", [config, *overrides]
    settings = load_settings(config, overrides, Path.cwd())
    from server_app import actions

    path = _path(arguments.out) if arguments.out else actions.fresh_directory(Path.cwd(), settings)
    actions.run(settings, path, _launch(arguments.runtime))


def resume(arguments: Namespace) -> None:
    """Finish an interrupted run."""
    from server_app import actions

    overrides = parse_overrides(arguments.overrides, Path.cwd())
    actions.resume(_path(arguments.directory), overrides, _launch(arguments.runtime))


def extend(arguments: Namespace) -> None:
    """Teach a finished run more tasks, such as data.path=NEW."""
    from server_app import actions

    overrides = parse_overrides(arguments.overrides, Path.cwd())
    actions.extend(_path(arguments.directory), overrides, _launch(arguments.runtime))


def methods(arguments: Namespace) -> None:
    """List the methods, what each needs, and what leaves a site."""
    for name, method in METHODS.items():
        print(f"{name:<12} {method.summary}. Needs: {method.needs}. Leaves a site: {method.leaves_a_site}.")


def _path(text: str) -> Path:
    return absolute(text, Path.cwd(), "The path")


def _launch(runtime: str) -> "Launch":
    from server_app.cli import in_process, simulation

    return simulation.launch if runtime == "ray" else in_process.launch
