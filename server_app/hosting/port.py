"""The connections to the federation's port, of which neither strangers nor any one site can hold more than a few.

A connection is a stranger's until the gate has seen a site's signature on it. When there is no room, an older
connection gives way, so that those who merely wait cannot lock a site out.
"""

import asyncio
import ipaddress
import socket
from collections import Counter, defaultdict
from contextlib import suppress
from functools import partial
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

MOST_STRANGERS = 256
SECONDS_FOR_A_STRANGER = 15
MOST_OF_A_SITE = 8
"""A SuperNode uses three."""
SECONDS_AFTER_A_FAILED_ACCEPT = 0.1

Connection = asyncio.Task[None]
"""The task that serves a connection. Cancelling it closes that."""


class Port:
    """Accepts connections for a running server's app. A request's ``state.claim(site)`` gives its own to that site."""

    def __init__(self, server: uvicorn.Server) -> None:
        self.server = server
        self._strangers: dict[Connection, str] = {}
        """Each with the network that it comes from, the oldest first."""
        self._of_site: dict[str, list[Connection]] = defaultdict(list)
        """The least recently used first."""

    async def serve(self, listener: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        listener.setblocking(False)
        while True:
            try:
                accepted, (host, *_) = await loop.sock_accept(listener)
            except OSError:  # The other end has gone already, or this process has no descriptor left.
                await asyncio.sleep(SECONDS_AFTER_A_FAILED_ACCEPT)
                continue
            if len(self._strangers) >= MOST_STRANGERS:
                self._close(self._oldest_of_the_busiest_network())
            self._strangers[asyncio.create_task(self._keep(accepted))] = network_of(host)
            await asyncio.sleep(0)  # Or a long queue would keep the open connections from their turn.

    async def _keep(self, accepted: socket.socket) -> None:
        """Serve one connection until either end closes it."""
        loop, connection, server = asyncio.get_running_loop(), asyncio.current_task(), self.server
        assert connection
        timer = loop.call_later(SECONDS_FOR_A_STRANGER, self._close_if_stranger, connection)
        state = {**server.lifespan.state, "claim": partial(self._claim, connection)}
        protocol = Http(server.config, server.server_state, state)
        try:
            with suppress(OSError):
                accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                await loop.connect_accepted_socket(lambda: protocol, accepted, ssl=server.config.ssl)
                await protocol.closed.wait()
        finally:
            timer.cancel()
            self._strangers.pop(connection, None)
            if protocol.transport:
                protocol.transport.abort()

    def _claim(self, connection: Connection, site: str) -> None:
        self._strangers.pop(connection, None)
        others = [each for each in self._of_site[site] if each is not connection and not each.done()]
        if len(others) >= MOST_OF_A_SITE:
            self._close(others.pop(0))
        self._of_site[site] = [*others, connection]

    def _oldest_of_the_busiest_network(self) -> Connection:
        ((busiest, _),) = Counter(self._strangers.values()).most_common(1)
        return next(connection for connection, network in self._strangers.items() if network == busiest)

    def _close_if_stranger(self, connection: Connection) -> None:
        if connection in self._strangers:
            self._close(connection)

    def _close(self, connection: Connection) -> None:
        self._strangers.pop(connection, None)
        connection.cancel()


class Http(H11Protocol):
    """HTTP by h11, which unlike uvicorn's default parser limits the size of a request's headers."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.closed = asyncio.Event()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.closed.set()

    def timeout_keep_alive_handler(self) -> None:
        """Leave an idle connection open. On a slow link, the last response may still be on its way."""


def network_of(host: str) -> str:
    """Return an IPv4 address as it is, and of an IPv6 address the /64, since one host may have all of that."""
    address = ipaddress.ip_address(host)
    if isinstance(address, ipaddress.IPv4Address):
        return host
    return str(address.ipv4_mapped or ipaddress.IPv6Network((int(address), 64), strict=False))
