"""The deployed runtime, `--federation KIT`: a Grid from the command's own process onto the kit's SuperLink."""

import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path

import httpx

from can_flower.config import Settings
from can_flower.console import say, some_of, warn
from can_flower.errors import FederationError, InputError, ResumableError
from can_flower.hosting.flower.grid import connect
from can_flower.hosting.kit import Kit
from can_flower.hosting.supervisor import bypass_proxies_for_this_host
from can_flower.storage.edition import MODEL_FILE
from can_flower.storage.files import file_digest
from server_app.hosting import control, renewal
from server_app.hosting.named_grid import NamedGrid
from server_app.hosting.offers import offer_run
from server_app.settings.reading import PRESETS, Layer, build, parse_overrides, read_layers
from server_app.training.actions import Runtime
from server_app.training.runner import Runner

SECONDS_FOR_SERVE = 10
SECONDS_FOR_DELIVERY = 120
PROTECTED = {"federation.secure_sums": "auto", "federation.defence": "auto"}
"""A deployment has these even under a preset that switches them off for simulation."""


def site_count(kit: Kit) -> Layer:
    """Return the setting that counts the kit's sites."""
    if not (sites := kit.sites()):
        raise InputError(f"{kit.path} has no sites. `can-flower federation add` adds them.")
    return {"federation.sites": len(sites)}


def settings_for(kit: Kit, config: str, overrides: Sequence[str], directory: Path) -> Settings:
    """Load settings in which the kit's sites and their folders replace a preset's, but not what the user wrote."""
    layers = read_layers(config, directory)
    presets = [read_layers(name, directory)[-1] for name in PRESETS]
    below = next((place for place, layer in enumerate(layers) if layer not in presets), len(layers))
    deployed = site_count(kit) | {"data.source": "folders", "data.path": None} | PROTECTED
    return build([*layers[:below], deployed, *layers[below:], parse_overrides(overrides, directory)])


@contextmanager
def open_grid(kit: Kit, directory: Path) -> Iterator[NamedGrid]:
    """Open a run on the kit's SuperLink, and yield its Grid. ``directory`` is the name that `status` shows."""
    try:
        with (
            control.open_run(kit, directory) as token,
            closing(connect(control.read_address(kit), kit.authority(), token)) as grid,
        ):
            yield NamedGrid(grid)
    except httpx.HTTPError as error:
        cause = "has ended this run" if isinstance(error, httpx.HTTPStatusError) else f"is gone ({error})"
        raise FederationError(f"The SuperLink {cause}. Was `can-flower serve` stopped?") from None


@contextmanager
def runtime_of(kit: Kit) -> Iterator[Runtime]:
    """Yield the kit's runtime once its server answers, so that nothing is written if none is running.

    If the run fails, the command that resumes it gains the kit.
    """
    bypass_proxies_for_this_host()
    renewal.warn_of_expiry(kit, renewal.expiry(kit))
    sites = control.ask_status(kit, SECONDS_FOR_SERVE)["sites"]
    if absent := [name for name, site in sites.items() if not site["online"]]:
        say(f"Not online yet: {', '.join(absent)}.")

    def runtime(runner: Runner) -> AbstractContextManager[NamedGrid]:
        runner.trainer.expected = list(sites)
        return open_grid(kit, runner.run.path)

    try:
        yield runtime
    except ResumableError as error:
        error.command += f" --federation {shlex.quote(str(kit.path))}"
        raise


@contextmanager
def delivering(kit: Kit, run: Path) -> Iterator[Runtime]:
    """Yield the kit's runtime. Afterwards offer the run's model, and wait for the sites that are online to take it."""
    with runtime_of(kit) as runtime:
        yield runtime
    offer_run(kit, run)
    end = time.monotonic() + SECONDS_FOR_DELIVERY
    try:
        while (status := control.ask_status(kit))["yet_to_see"] and time.monotonic() < end:
            time.sleep(0.2)
    except FederationError as error:
        warn(f"The sites get the model once the server is back. {error}")
        return
    revision = file_digest(run / MODEL_FILE)
    if lacking := [name for name, site in status["sites"].items() if site["model"] != revision]:
        warn(f"The model is not yet at: {some_of(lacking)}. `serve` goes on offering it.")
    else:
        say("Every site has the model in its kit.")
