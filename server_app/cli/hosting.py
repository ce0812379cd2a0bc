"""The commands of a deployment, with their arguments. Each imports what it needs."""

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable
from pathlib import Path

from can_flower.config import normal_name
from can_flower.errors import InputError
from server_app.cli.commands import Handler
from server_app.settings.reading import absolute, require_text

SITES_HELP = "names, with commas between them. NAME=FILE.pub is a site that brings its own public key"


def add_arguments(command: Callable[[Handler], ArgumentParser]) -> None:
    actions = command(federation).add_subparsers(required=True, dest="action", metavar="ACTION")
    init = actions.add_parser("init", help="write a kit for the server, and one for each site")
    add = actions.add_parser("add", help="write kits for more sites, and accept their keys")
    remove = actions.add_parser("remove", help="no longer accept these sites' keys")
    renew = actions.add_parser("renew", help="renew the server's certificate, for the address in its kit.yaml")
    for parser in (init, add, remove, renew):
        parser.add_argument("kits", metavar="KITS", help="the folder of kits")
    init.add_argument("--server", required=True, metavar="HOST:PORT", help="as the sites reach it")
    for parser in (init, add, remove):
        told = "names, with commas between them" if parser is remove else SITES_HELP
        parser.add_argument("--sites", required=True, nargs="+", action="extend", metavar="NAMES", help=told)
    actions.add_parser("key", help="at a site, make its own key").add_argument("file", metavar="FILE")
    server, site, overview = command(serve), command(join), command(status)
    for parser in (server, site, overview):
        parser.add_argument("kit", metavar="KIT")
    server.add_argument("--listen", metavar="HOST:PORT", help="by default the kit's port, on every interface")
    site.add_argument("--data", required=True, metavar="FOLDER", help="the site's images")
    site.add_argument("--state", metavar="FOLDER", help="by default state/ in the kit")
    site.add_argument("--key", metavar="FILE", help="by default site.key in the kit")
    site.add_argument("--device", help="auto, cpu, cuda or cuda:N")
    site.add_argument("--threads", type=int, metavar="N", help="by default training.threads, or else every core")
    site.add_argument("--backbone", metavar="FILE.py:FUNCTION", help="this site's copy of a run's own backbone")
    overview.add_argument("--json", action="store_true")


def federation(arguments: Namespace) -> None:
    """Write the kits of a new federation, add or remove sites, or renew the server's certificate."""
    from can_flower.hosting.kit import Address
    from client_app.guard.policy import TEMPLATE
    from server_app.hosting import kits

    match arguments.action:
        case "init":
            address = Address.parse(arguments.server, "--server")
            kits.found(_path(arguments.kits), address, _sites(arguments.sites), TEMPLATE)
        case "add":
            kits.add(kits.server_kit(_path(arguments.kits)), _sites(arguments.sites), TEMPLATE)
        case "remove":
            if any((sites := _sites(arguments.sites)).values()):
                raise InputError("To remove a site, give only its name.")
            kits.remove(kits.server_kit(_path(arguments.kits)), list(sites))
        case "renew":
            kits.renew(kits.server_kit(_path(arguments.kits)))
        case "key":
            kits.make_key(_path(arguments.file))


def serve(arguments: Namespace) -> None:
    """Run a federation's server, until Ctrl-C."""
    from can_flower.hosting.kit import Address
    from server_app.hosting import kits, serving

    listen = Address.parse(arguments.listen, "--listen") if arguments.listen else None
    serving.serve(kits.server_kit(_path(arguments.kit)), listen)


def join(arguments: Namespace) -> None:
    """Check a site and its way to the server, and then take part in runs, until Ctrl-C."""
    from can_flower.hosting.kit import Kit
    from client_app.hosting import joining

    options = {name: getattr(arguments, name) for name in ("data", "state", "device", "threads", "backbone")}
    options = {name: value for name, value in options.items() if value is not None}
    options |= {name: str(_path(options[name])) for name in options.keys() & {"data", "state"}}
    file, _, function = options.get("backbone", "").rpartition(":")
    if file:
        options["backbone"] = f"{_path(file)}:{function}"
    joining.join(Kit.open(_path(arguments.kit), server=False), _path(arguments.key) if arguments.key else None, options)


def status(arguments: Namespace) -> None:
    """On the server, show each site by name, and the runs."""
    from server_app.hosting.kits import server_kit
    from server_app.hosting.status import show_status

    show_status(server_kit(_path(arguments.kit)), as_json=arguments.json)


def _sites(words: Iterable[str]) -> dict[str, Path | None]:
    """A space may follow a comma, whether or not the shell has split the list there."""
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
    require_text(str(path := absolute(text, Path.cwd(), "The path")), "The path")
    return path
