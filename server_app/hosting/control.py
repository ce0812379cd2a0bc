"""How commands on the server's host reach a running `serve`: by the address that `flwr run` reads too."""

import json
import time
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx

from can_flower.console import on_one_line
from can_flower.errors import FederationError
from can_flower.hosting import keys
from can_flower.hosting import kit as files
from can_flower.hosting.kit import Address, Kit
from can_flower.storage.files import write_atomically
from server_app.hosting import renewal

STATUS_ROUTE, RUN_ROUTE = "/can-flower/status", "/can-flower/run"
SECONDS_TO_ANSWER = 60
UNSEEN = {"online": False, "address": None, "last_seen": None, "problem": None, "model": None}
SERVED = "CAN_FLOWER_SERVED"
"""Names the kit, in the environment of each ServerApp that `serve` starts for `flwr run`."""


def write_address(kit: Kit, address: Address) -> None:
    """Write the address of the control port into the kit, as a Flower configuration."""
    authority = json.dumps(str(kit.path / files.AUTHORITY), ensure_ascii=False)
    lines = ["[superlink]", 'default = "federation"', "[superlink.federation]", f'address = "{address}"']
    write_atomically(_config_file(kit), "\n".join([*lines, f"root-certificates = {authority}\n"]).encode())


def read_address(kit: Kit) -> str:
    return tomllib.loads(_config_file(kit).read_text("utf-8"))["superlink"]["federation"]["address"]


def ask_status(kit: Kit, patience: float = 0) -> dict[str, Any]:
    """Ask `serve` for its sites and runs. ``patience`` is the seconds to wait for one that is just starting."""
    end, cause = time.monotonic() + patience, ""
    while True:
        with suppress(FileNotFoundError, KeyError, tomllib.TOMLDecodeError):
            try:
                with _client(kit) as client:
                    answer = client.get(STATUS_ROUTE)
                if answer.is_error:
                    raise FederationError(answer.text)
                return answer.json()
            except httpx.TransportError as error:
                cause = "" if _was_refused(error) else f" ({error})"
        if time.monotonic() >= end:
            raise FederationError(f"No server answers for this kit{cause}. Start one: can-flower serve {kit.path}")
        time.sleep(0.2)


def show_status(kit: Kit, *, as_json: bool) -> None:
    """Print each site by name, and the runs. If no server answers, print what the kit says, and then raise."""
    registered = kit.sites()
    expires = renewal.expiry(kit)
    live: dict[str, Any] = {"sites": {}, "runs": [], "model": None}
    try:
        live, failure = ask_status(kit), None
    except FederationError as error:
        failure = error
    sites = {name: live["sites"].get(name, UNSEEN) | {"key": keys.fingerprint(key)} for name, key in registered.items()}
    if as_json:
        server = {"server": str(kit.address), "serving": not failure, "certificate_expires": f"{expires:%Y-%m-%d}"}
        present = {"sites": sites, "runs": live["runs"], "model": live["model"]}
        print(json.dumps(server | present, indent=1, ensure_ascii=False))
    else:
        print(f"{kit.address} is {'not ' * bool(failure)}being served. Its certificate lasts until {expires:%Y-%m-%d}.")
        for name, site in sites.items():
            seen = f"  last seen {site['last_seen']} at {site['address']}" if site["last_seen"] else ""
            model = f"  model {site['model'][:12]}" if site["model"] else ""
            state, problem = "online" if site["online"] else "offline", site["problem"]
            line = f"{name:<{max(map(len, sites))}}  {state:<7}  key {site['key']}{model}{seen}"
            print(on_one_line(f"{line}: {problem}" if problem else line))
        if live["model"]:
            print(f"The sites are offered the model {live['model'][:12]}.")
        for run in live["runs"]:
            print(on_one_line(f"Running: {run['directory'] or 'Flower run ' + run['id']}"))
    renewal.warn_of_expiry(kit, expires)
    if failure:
        raise failure


@contextmanager
def open_run(kit: Kit, directory: Path) -> Iterator[str]:
    """Start a run on the SuperLink, which ends with this block, and yield its token."""
    with _client(kit) as client, client.stream("POST", RUN_ROUTE, content=json.dumps(str(directory))) as answer:
        lines = answer.raise_for_status().iter_lines()  # Kept, since dropping it closes the connection.
        yield next(lines)


def _config_file(kit: Kit) -> Path:
    return kit.path / files.FLOWER_HOME / "config.toml"


def _client(kit: Kit) -> httpx.Client:
    address = f"https://{read_address(kit)}"
    return httpx.Client(base_url=address, verify=kit.trust(), trust_env=False, timeout=SECONDS_TO_ANSWER)


def _was_refused(error: BaseException | None) -> bool:
    """Whether an error comes from a port on which nothing listens."""
    while error and not isinstance(error, ConnectionRefusedError):
        error = error.__cause__ or error.__context__
    return error is not None
