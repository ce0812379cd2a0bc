"""`--federation KIT`: the runner works in the command's own process, on a Grid onto the kit's SuperLink."""

import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import httpx

from can_flower.config import Settings
from can_flower.console import say
from can_flower.errors import FederationError, InputError
from can_flower.hosting.flower.grid import connect
from can_flower.hosting.kit import Kit
from can_flower.hosting.supervisor import bypass_proxies_for_this_host
from server_app.hosting import control
from server_app.hosting.names import NamedGrid
from server_app.settings.reading import PRESETS, Layer, build, parse_overrides, read_layers
from server_app.training.actions import Launch
from server_app.training.runner import Runner

SECONDS_FOR_SERVE = 10


def count_of_sites(kit: Kit) -> Layer:
    if not (sites := kit.sites()):
        raise InputError(f"{kit.path} has no sites. `can-flower federation add` adds them.")
    return {"federation.sites": len(sites)}


def settings_for(kit: Kit, config: str, overrides: Sequence[str], directory: Path) -> Settings:
    """The kit's sites and their folders take the place of a preset's, but not of what the user wrote."""
    layers = read_layers(config, directory)
    presets = [read_layers(name, directory)[-1] for name in PRESETS]
    below = next((place for place, layer in enumerate(layers) if layer not in presets), len(layers))
    deployed = count_of_sites(kit) | {"data.source": "folders", "data.path": None}
    return build([*layers[:below], deployed, *layers[below:], parse_overrides(overrides, directory)])


@contextmanager
def lent_grid(kit: Kit, directory: Path) -> Iterator[NamedGrid]:
    with (
        control.lent_run(kit, directory) as token,
        closing(connect(control.address_of(kit), kit.authority(), token)) as grid,
    ):
        yield NamedGrid(grid)


@contextmanager
def launcher(kit: Kit) -> Iterator[Launch]:
    """Fails before anything is written, if no server is running. The advice on how to go on gains the kit."""
    bypass_proxies_for_this_host()
    sites = control.ask_status(kit, SECONDS_FOR_SERVE)["sites"]
    if absent := [name for name, site in sites.items() if not site["online"]]:
        say(f"Not online yet: {', '.join(absent)}.")

    def launch(runner: Runner) -> None:
        try:
            with lent_grid(kit, runner.run.path) as grid:
                runner.drive(grid)
        except httpx.HTTPError as error:
            cause = "has ended this run" if isinstance(error, httpx.HTTPStatusError) else f"is gone ({error})"
            raise FederationError(f"The SuperLink {cause}. Was `can-flower serve` stopped?") from None

    try:
        yield launch
    except FederationError as error:
        flag = f"--federation {shlex.quote(str(kit.path))}"
        raise FederationError(re.sub("can-flower resume .*", lambda found: f"{found[0]} {flag}", str(error))) from None
