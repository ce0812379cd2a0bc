"""`can-flower serve`: the SuperLink behind its gate, and the SuperExec that `flwr run` needs."""

import asyncio
import os
import socket
import ssl
import sysconfig
from contextlib import AbstractContextManager, nullcontext
from datetime import UTC, datetime, timedelta

import uvicorn

from can_flower.console import say, warn
from can_flower.errors import InputError
from can_flower.hosting import keys
from can_flower.hosting import kit as files
from can_flower.hosting.flower.superlink import SuperLink, run_server_apps
from can_flower.hosting.kit import LOOPBACK, Address, Kit
from can_flower.hosting.supervisor import supervise
from server_app.hosting import certificates, control
from server_app.hosting.gate import Gate
from server_app.hosting.members import Members

EXPIRY_NOTICE = timedelta(days=30)
SECONDS_BETWEEN_LOOKS = 0.5
SECONDS_KEPT_OPEN = 60
"""Longer than clients keep an idle connection, so that none is closed just as it is used again."""
RENEW = "Run: can-flower federation renew"


class Server(uvicorn.Server):
    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        """Leave signals alone. The SuperLink has nothing to save, so it need not wait for requests that are open."""
        return nullcontext()


def serve(kit: Kit, listen: Address | None) -> None:
    """Run the server until Ctrl-C. This process owns the ports, so they stay the same when the SuperLink restarts."""
    sites = kit.sites()
    _check_certificate(kit)
    with kit.lock("serve"), _public_socket(kit.address, listen) as public, socket.create_server((LOOPBACK, 0)) as own:
        address = Address(*own.getsockname())
        control.write_address(kit, address)
        os.environ.update({"FLWR_HOME": str(kit.path / files.FLOWER_HOME), control.SERVED: "1"})
        os.environ["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
        say(f"Serving {kit.address} on {Address(*public.getsockname()[:2])}, for {', '.join(sites) or 'no site yet'}.")
        supervise(
            {
                "SuperLink": lambda _: _run_link(kit, public, own),
                "SuperExec": lambda _: run_server_apps(str(address), kit.path / files.AUTHORITY),
            }
        )


def _check_certificate(kit: Kit) -> None:
    path = kit.path / files.CERTIFICATE
    certificate = certificates.read_certificate(path)
    kit.trust()
    if not certificates.is_for(certificate, kit.address):
        raise InputError(f"{path} is not for {kit.address.host}. {RENEW} {kit.path}")
    expires = certificate.not_valid_after_utc
    if expires < datetime.now(UTC):
        raise InputError(f"{path} expired on {expires:%Y-%m-%d}. {RENEW} {kit.path}")
    if expires < datetime.now(UTC) + EXPIRY_NOTICE:
        warn(f"{path} expires on {expires:%Y-%m-%d}. {RENEW} {kit.path}")
    _load_certificate(kit, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))


def _load_certificate(kit: Kit, context: ssl.SSLContext) -> None:
    try:
        context.load_cert_chain(kit.path / files.CERTIFICATE, kit.path / files.SERVER_KEY)
    except OSError as error:
        raise InputError(f"Cannot use {kit.path / files.SERVER_KEY} with {files.CERTIFICATE}: {error}") from None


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
    config = uvicorn.Config(
        Gate(members, own.getsockname()[1]),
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
        runner.run(_serve_and_follow(Server(config), [public, own], members))


async def _serve_and_follow(server: Server, sockets: list[socket.socket], members: Members) -> None:
    """Serve, and follow the kit's sites and certificate without a restart."""
    serving = asyncio.create_task(server.serve(sockets))
    path = members.kit.path / files.CERTIFICATE
    loaded = path.read_bytes()
    while not serving.done():
        await asyncio.sleep(SECONDS_BETWEEN_LOOKS)
        members.refresh()
        if server.config.ssl and loaded != (present := keys.read_pem(path)):
            _load_certificate(members.kit, server.config.ssl)
            loaded = present
    await serving
