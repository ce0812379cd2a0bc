"""What every request passes first: the checks of its Host, its Origin, its token and its size."""

import ipaddress
import secrets
from collections.abc import Collection
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

LARGEST_UPLOAD, LARGEST_OTHER_BODY = 2**28, 2**20
HEADERS = {
    "cache-control": "no-store",
    "content-security-policy": "default-src 'none'; form-action 'self'; frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "referrer-policy": "same-origin",
    "x-content-type-options": "nosniff",
}
ASK_FOR_TOKEN = (
    '<!doctype html><html lang="en"><title>can-flower</title><form><p>Open the address that <code>can-flower app'
    '</code> has printed, or give its token.</p><input name="token" type="password" aria-label="Token" autofocus> '
    "<button>Open</button></form></html>"
)


class Guard:
    """An ASGI app around another. With ``public``, any IP address may stand in Host, and not only loopback's."""

    def __init__(self, app: ASGIApp, token: str, names: Collection[str] = (), *, public: bool = False) -> None:
        self.app, self.token, self.public = app, token, public
        self.names = {"localhost", *map(str.lower, names)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        request = Request(scope)
        limit = LARGEST_UPLOAD if scope["path"] == "/predict" else LARGEST_OTHER_BODY
        answer = self._refusal(request, limit) or self.app
        await answer(scope, _limited(receive, limit), send_with_headers)

    def _refusal(self, request: Request, limit: int) -> Response | None:
        """Refuse a request before any of its body is read."""
        headers, path = request.headers, request.scope["path"]
        host = headers.get("host", "")
        if not self._is_own(host):
            return _refused(400, "This server does not go by that name. `can-flower app --name NAME` adds one.")
        if headers.get("origin", f"http://{host}") not in (f"http://{host}", f"https://{host}"):
            return _refused(403, "The pages of other sites may not use this server.")
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = bearer.strip() if scheme.lower() == "bearer" else request.query_params.get("token", "") * (path == "/")
        if path != "/health" and not secrets.compare_digest(given.encode(errors="replace"), self.token.encode()):
            wanted = {"www-authenticate": "Bearer"}
            text = "The token is missing or wrong. Send it as `Authorization: Bearer TOKEN`."
            return HTMLResponse(ASK_FOR_TOKEN, 401, wanted) if path == "/" else _refused(401, text, wanted)
        return _refused(413, _too_large(limit)) if int(headers.get("content-length", 0)) > limit else None

    def _is_own(self, host: str) -> bool:
        """Return whether a Host header names this server. A stranger's name may have been pointed at loopback."""
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            return "@" not in host and (name in self.names or ipaddress.ip_address(name).is_loopback or self.public)
        return False


def _refused(status: int, text: str, headers: dict[str, str] | None = None) -> Response:
    return JSONResponse({"detail": text}, status, headers)


def _too_large(limit: int) -> str:
    return f"A request here may have at most {limit:,} bytes. Send fewer pictures at once."


def _limited(receive: Receive, limit: int) -> Receive:
    """Return a ``receive`` that stops a body of no stated length at the limit."""
    received = 0

    async def counting() -> Message:
        nonlocal received
        message = await receive()
        received += len(message.get("body", b""))
        if received > limit:
            raise HTTPException(413, _too_large(limit))
        return message

    return counting
