"""Putting the API and the page together, and serving them."""

import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Collection
from importlib.metadata import version
from urllib.parse import quote

import uvicorn
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse, Response

from can_flower.console import printable, say, warn
from can_flower.errors import InputError
from can_flower.hosting.kit import Address, Kit
from client_app.web import api, page_routes
from client_app.web.desk import Desk, StaleError
from client_app.web.guard import Guard
from client_app.web.inference import NoModelError

TOKEN = "CAN_FLOWER_TOKEN"
MOST_CONNECTIONS = 200
SECONDS_BETWEEN_LOOKS = 0.3
SECONDS_AFTER_A_FAILURE = 10
STATUSES = {NoModelError: 503, StaleError: 409, InputError: 400}


def application(desk: Desk, kit: Kit | None) -> FastAPI:
    """Return the API and the page, without their guard. FastAPI's own pages are off, since they load from outside."""
    app = FastAPI(title="can-flower", version=version("can-flower"), docs_url=None, redoc_url=None)
    app.include_router(api.routes(desk.models, desk.batcher))
    app.include_router(page_routes.routes(desk, kit, printable(kit.name if kit else desk.models.folder.name)))

    @app.exception_handler(InputError)
    def refuse(request: Request, error: InputError) -> Response:
        status = next(status for kind, status in STATUSES.items() if isinstance(error, kind))
        return JSONResponse({"detail": printable(str(error))}, status)

    return app


def serve(desk: Desk, kit: Kit | None, address: Address, names: Collection[str]) -> None:
    """Print the page's address, and serve until Ctrl-C."""
    given = os.environ.get(TOKEN, "").strip()
    if not (given.isascii() and given.isprintable()):
        raise InputError(f"{TOKEN} may have only ASCII letters, digits and signs.")
    token = given or secrets.token_urlsafe(24)
    with _listening(address) as listener:
        bound = Address(*listener.getsockname()[:2])
        assert bound.ip
        if public := not bound.ip.is_loopback:
            warn(f"Other hosts can reach {bound}, and nothing is encrypted. Put a proxy with TLS before it.")
        guard = Guard(application(desk, kit), token, [address.host, *names], public=public)
        _repeat(desk.models.follow)
        _repeat(desk.work)
        shown = Address("localhost" if bound.ip.is_unspecified else address.host, bound.port)
        say(f"The API and the page want the token in {TOKEN}." if given else "Open this address. Ctrl-C ends it.")
        print(f"http://{shown}/{'' if given else f'?token={quote(token)}'}", flush=True)
        options = {"proxy_headers": False, "server_header": False, "access_log": False, "log_level": "error"}
        config = uvicorn.Config(guard, ws="none", http="h11", limit_concurrency=MOST_CONNECTIONS, **options)  # type: ignore[arg-type]
        uvicorn.Server(config).run([listener])


def _listening(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        listener = socket.create_server((address.host, address.port), family=family)
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        raise InputError(f"Cannot listen on {address}: {cause}. --port 0 takes any free port.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return listener


def _repeat(step: Callable[[], object]) -> None:
    """Take a step again and again in the background, with a pause whenever it has found nothing to do."""

    def loop() -> None:
        while True:
            try:
                time.sleep(0 if step() else SECONDS_BETWEEN_LOOKS)
            except InputError as error:
                warn(f"{error} The app goes on with what it has.")
            except Exception as error:  # A network's own code fails with errors of every type.
                warn(f"{error!r}. The app goes on with what it has.")
                time.sleep(SECONDS_AFTER_A_FAILURE)

    threading.Thread(target=loop, daemon=True).start()
