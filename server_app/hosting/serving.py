"""`can-flower serve`: the SuperLink behind its gate, and the SuperExec that `flwr run` needs."""

import asyncio
import os
import socket
import sysconfig
from contextlib import AbstractContextManager, nullcontext

import uvicorn

from can_flower.console import say
from can_flower.errors import InputError
from can_flower.hosting import kit as files
from can_flower.hosting.flower.superlink import SuperLink, run_server_apps
from can_flower.hosting.kit import LOOPBACK, Address, Kit
from can_flower.hosting.supervisor import supervise
from server_app.hosting import control
from server_app.hosting.gate import Gate
from server_app.hosting.members import Members
from server_app.hosting.offers import Offers
from server_app.hosting.port import Port
from server_app.hosting.renewal import ServedCertificate, require_usable

SECONDS_BETWEEN_LOOKS = 0.5
SECONDS_KEPT_OPEN = 60
"""Longer than clients keep an idle connection, so that none is closed just as it is used again."""


class Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Leave signals alone. The SuperLink has nothing to save, so it need not wait for requests that are open."""
        return nullcontext()


def serve(kit: Kit, listen: Address | None) -> None:
    """Run the server until Ctrl-C. This process owns the ports, so they stay the same when the SuperLink restarts."""
    sites = kit.sites()
    require_usable(kit)
    with kit.lock("serve"), _public_socket(kit.address, listen) as public, socket.create_server((LOOPBACK, 0)) as own:
        address = Address(*own.getsockname())
        control.write_address(kit, address)
        os.environ.update({"FLWR_HOME": str(kit.path / files.FLOWER_HOME), control.SERVED: str(kit.path)})
        os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
        say(f"Serving {kit.address} on {Address(*public.getsockname()[:2])}, for {', '.join(sites) or 'no site yet'}.")
        supervise(
            {
                "SuperLink": lambda _: _run_link(kit, public, own),
                "SuperExec": lambda _: run_server_apps(str(address), kit.path / files.AUTHORITY),
            }
        )


def _public_socket(address: Address, listen: Address | None) -> socket.socket:
    """Listen on every interface, unless the federation's address is this host's loopback."""
    if not listen and (address.ip.is_loopback if address.ip else address.host == "localhost"):
        listen = address
    both = not listen and socket.has_dualstack_ipv6()
    listen = listen or Address("::" if both else "0.0.0.0", address.port)
    family = socket.AF_INET6 if ":" in listen.host else socket.AF_INET
    try:
        return socket.create_server((listen.host, listen.port), family=family, backlog=2048, dualstack_ipv6=both)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise InputError(f"Cannot listen on {listen}: {cause}.") from None


def _run_link(kit: Kit, public: socket.socket, own: socket.socket) -> None:
    """Run the SuperLink behind its gate, which is the only app that is given a socket."""
    authority, certificate, key = (kit.path / name for name in (files.AUTHORITY, files.CERTIFICATE, files.SERVER_KEY))
    members = Members(kit, SuperLink(authority, certificate, key))
    gate = Gate(members, Offers(kit), own.getsockname()[1])
    config = uvicorn.Config(
        gate,
        ssl_certfile=certificate,
        ssl_keyfile=key,
        proxy_headers=False,
        server_header=False,
        ws="none",
        lifespan="on",
        log_level="error",
        timeout_keep_alive=SECONDS_KEPT_OPEN,
    )
    config.load()
    with asyncio.Runner(loop_factory=config.get_loop_factory()) as runner:
        runner.run(_serve_and_follow(Server(config), public, own, gate))


async def _serve_and_follow(server: Server, public: socket.socket, own: socket.socket, gate: Gate) -> None:
    """Serve, and follow the kit's sites, certificate and offered run without a restart."""
    assert server.config.ssl
    certificate = ServedCertificate(gate.members.kit, server.config.ssl)
    serving = asyncio.create_task(server.serve([own]))
    while not (server.started or serving.done()):
        await asyncio.sleep(SECONDS_BETWEEN_LOOKS / 10)
    accepting = asyncio.create_task(Port(server).serve(public))
    while not (ended := [task for task in (serving, accepting) if task.done()]):
        certificate.follow()
        await gate.offers.follow()
        await asyncio.sleep(SECONDS_BETWEEN_LOOKS)
        gate.members.refresh()
    await ended[0]
