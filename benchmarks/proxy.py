"""A proxy on loopback, between one site and a benchmark's own server, that loses responses or passes uploads slowly."""

import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx

PIECE = 2**12

Rule = Callable[[str, bytes], bool]
"""Given a route and its response, says whether this is the one to lose."""


class Proxy(ThreadingHTTPServer):
    """It ends TLS with the server's own certificate. ``lost`` has the route of each response that it has lost."""

    def __init__(self, server_kit: Path, upstream: str) -> None:
        super().__init__(("127.0.0.1", 0), Relay)
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(server_kit / "server.crt", server_kit / "server.key")
        self.socket = context.wrap_socket(self.socket, server_side=True, do_handshake_on_connect=False)
        trust = ssl.create_default_context(cafile=server_kit / "ca.crt")
        self.upstream = httpx.Client(base_url=f"https://{upstream}", verify=trust, trust_env=False, timeout=60)
        self.address = f"127.0.0.1:{self.server_port}"
        self.lost: list[str] = []
        self.bytes_per_second = float("inf")
        self.largest_body = 0
        self.silent = False
        self._rule: Rule | None = None
        self._lock = threading.Lock()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def lose_next(self, rule: Rule, *, silently: bool = False) -> None:
        """Lose one response, by closing its connection or else by saying nothing."""
        self._rule, self.silent = rule, silently

    def loses(self, route: str, response: bytes) -> bool:
        with self._lock:
            if lost := bool(self._rule and self._rule(route, response)):
                self._rule = None
                self.lost.append(route)
        return lost


class Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Proxy

    def handle(self) -> None:
        with suppress(OSError, httpx.HTTPError):
            super().handle()

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"]))
        self.server.largest_body = max(self.server.largest_body, len(body))

        def slowly() -> Iterator[bytes]:
            for start in range(0, len(body), PIECE):
                yield (piece := body[start : start + PIECE])
                time.sleep(len(piece) / self.server.bytes_per_second)

        response = self.server.upstream.post(self.path, content=slowly(), headers=dict(self.headers))
        if self.server.loses(self.path, response.content):
            if self.server.silent:
                self.rfile.read(1)  # Until the site hangs up.
            self.close_connection = True
            return
        self.send_response(response.status_code)
        self.send_header("content-type", response.headers.get("content-type", "text/plain"))
        self.send_header("content-length", str(len(response.content)))
        self.end_headers()
        self.wfile.write(response.content)

    def log_message(self, *_: object) -> None:
        """Say nothing of each request."""


def with_a_message(route: str, response: bytes) -> bool:
    return route.endswith("/pull-messages") and bool(response)


def of_a_part(route: str, response: bytes) -> bool:
    return route.endswith("/push-object")
