"""`can-flower status`: each site by name."""

import json
from typing import Any

from can_flower.console import on_one_line
from can_flower.errors import FederationError
from can_flower.hosting import keys
from can_flower.hosting.kit import CERTIFICATE, Kit
from server_app.hosting import certificates, control

UNSEEN = {"online": False, "address": None, "last_seen": None, "problem": None}


def show_status(kit: Kit, *, as_json: bool) -> None:
    """If no server answers, what the kit says is printed before the error."""
    registered, expires = kit.sites(), certificates.read_certificate(kit.path / CERTIFICATE).not_valid_after_utc
    live: dict[str, Any] = {"sites": {}, "runs": []}
    try:
        live, failure = control.ask_status(kit), None
    except FederationError as error:
        failure = error
    sites = {name: live["sites"].get(name, UNSEEN) | {"key": keys.fingerprint(key)} for name, key in registered.items()}
    if as_json:
        server = {"server": str(kit.address), "serving": not failure, "certificate_expires": f"{expires:%Y-%m-%d}"}
        print(json.dumps(server | {"sites": sites, "runs": live["runs"]}, indent=1, ensure_ascii=False))
    else:
        print(f"{kit.address} is {'not ' * bool(failure)}being served. Its certificate lasts until {expires:%Y-%m-%d}.")
        for name, site in sites.items():
            seen = f"  last seen {site['last_seen']} at {site['address']}" if site["last_seen"] else ""
            state, problem = "online" if site["online"] else "offline", site["problem"]
            line = f"{name:<{max(map(len, sites))}}  {state:<7}  key {site['key']}{seen}"
            print(on_one_line(f"{line}: {problem}" if problem else line))
        for run in live["runs"]:
            print(on_one_line(f"Running: {run['directory'] or 'Flower run ' + run['id']}"))
    if failure:
        raise failure
