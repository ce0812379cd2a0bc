"""The commands of a deployment. Each imports what it needs, so that ``--help`` is quick."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from can_flower.console import as_log
from can_flower.errors import InputError
from server_app.cli.commands import AsJson, ListOptions, full_path

SITES_HELP = "Names, with commas between them. NAME=FILE.pub is a site that brings its own public key."

Kits = Annotated[str, Argument(metavar="KITS")]
NewSites = Annotated[list[str], Option(metavar="NAMES", help=SITES_HELP)]
Listen = Annotated[str | None, Option(metavar="HOST:PORT", help="By default the kit's port, on every interface.")]

app = Typer()
federation = Typer(help="Write the kits of a new federation, add or remove sites, or renew the server's certificate.")
app.add_typer(federation, name="federation")


@federation.command(cls=ListOptions)
def init(
    folder: Kits, server: Annotated[str, Option(metavar="HOST:PORT", help="As the sites reach it.")], sites: NewSites
) -> None:
    """Write a kit for the server, and one for each site."""
    from can_flower.hosting.kit import Address
    from client_app.guard.policy import TEMPLATE
    from server_app.hosting import kits

    kits.create_federation(_path(folder), Address.parse(server, "--server"), _parse_sites(sites), TEMPLATE)


@federation.command(cls=ListOptions)
def add(folder: Kits, sites: NewSites) -> None:
    """Write kits for more sites, and accept their keys."""
    from client_app.guard.policy import TEMPLATE
    from server_app.hosting import kits

    kits.add_sites(kits.server_kit(_path(folder)), _parse_sites(sites), TEMPLATE)


@federation.command(cls=ListOptions)
def remove(
    folder: Kits, sites: Annotated[list[str], Option(metavar="NAMES", help="Names, with commas between them.")]
) -> None:
    """No longer accept these sites' keys."""
    from server_app.hosting import kits

    key_files = _parse_sites(sites)
    if any(key_files.values()):
        raise InputError("To remove a site, give only its name.")
    kits.remove_sites(kits.server_kit(_path(folder)), list(key_files))


@federation.command()
def peers(folder: Kits) -> None:
    """Sign the list of the server's sites, by which each site checks the others' masking keys."""
    from server_app.hosting import kits

    kits.list_peers(kits.server_kit(_path(folder)))


@federation.command()
def renew(folder: Kits) -> None:
    """Renew the server's certificate, for the address in its kit.yaml."""
    from server_app.hosting import kits

    kits.renew_certificate(kits.server_kit(_path(folder)))


@federation.command()
def key(file: str) -> None:
    """At a site, make its own key."""
    from server_app.hosting import kits

    kits.make_key(_path(file))


@app.command()
def serve(kit: str, listen: Listen = None) -> None:
    """Run a federation's server, until Ctrl-C."""
    from can_flower.hosting.kit import Address
    from server_app.hosting import kits, serving

    address = Address.parse(listen, "--listen") if listen else None
    with as_log():
        serving.serve(kits.server_kit(_path(kit)), address)


@app.command()
def join(
    kit: str,
    data: Annotated[str, Option(metavar="FOLDER", help="The site's images.")],
    state: Annotated[str | None, Option(metavar="FOLDER", help="By default state/ in the kit.")] = None,
    key: Annotated[str | None, Option(metavar="FILE", help="By default site.key in the kit.")] = None,
    device: Annotated[str | None, Option(help="auto, cpu, cuda or cuda:N.")] = None,
    threads: Annotated[int | None, Option(metavar="N", help="By default training.threads, or else every core.")] = None,
    backbone: Annotated[str | None, Option(metavar="FILE.py:FUNCTION", help="This site's copy of a run's own.")] = None,
) -> None:
    """Check a site and its way to the server, and then take part in runs, until Ctrl-C."""
    from can_flower.hosting.kit import Kit
    from client_app.hosting import joining

    file, _, function = (backbone or "").rpartition(":")
    options = {
        "data": str(_path(data)),
        "state": None if state is None else str(_path(state)),
        "device": device,
        "threads": threads,
        "backbone": f"{_path(file)}:{function}" if file else backbone,
    }
    given = {name: value for name, value in options.items() if value is not None}
    with as_log():
        joining.join(Kit.open(_path(kit), server=False), _path(key) if key else None, given)


@app.command()
def status(kit: str, as_json: AsJson = False) -> None:
    """On the server, show each site by name, and the runs."""
    from server_app.hosting.control import show_status
    from server_app.hosting.kits import server_kit

    show_status(server_kit(_path(kit)), as_json=as_json)


@app.command()
def worker(socket: str) -> None:
    """Stay resident at a deployed site, and do the work of its SuperNode's messages."""
    from client_app.hosting.worker import serve

    with as_log():
        serve(full_path(socket))


def _parse_sites(words: Iterable[str]) -> dict[str, Path | None]:
    """Return each name in ``--sites``, with its key's file if it has one. A space may follow a comma."""
    from can_flower.config import normal_name

    sites: dict[str, Path | None] = {}
    for entry in filter(None, re.split(r"\s*,\s*", ",".join(words).strip())):
        name, equals, file = entry.partition("=")
        if (name := normal_name(name)) in sites:
            raise InputError(f"--sites names {name!r} twice.")
        if equals and not file:
            raise InputError(f"--sites: {entry} names no file.")
        sites[name] = _path(file) if file else None
    if not sites:
        raise InputError("--sites names no site.")
    return sites


def _path(text: str) -> Path:
    """Return an absolute path that can be written into a kit's files."""
    from server_app.settings.paths import require_text

    path = full_path(text)
    require_text(str(path), "The path")
    return path
