"""The gate before the SuperLink. Whatever it does not know to be allowed is refused.

The federation's port serves only registered sites' own requests, wherever they seem to come from: a proxy or
a tunnel makes any stranger look local. All else is on a second port, on loopback, for the server's own user.
"""

import asyncio
import json
import os
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import suppress
from pathlib import Path

from pydantic import ValidationError
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, PlainTextResponse, Response, StreamingResponse
from starlette.types import Message, Receive, Scope, Send

from can_flower.console import say
from can_flower.hosting import greeting
from can_flower.hosting.delivery import OFFER_ROUTE, PART_ROUTE, Holding, PartRequest
from can_flower.hosting.flower import signatures, superlink
from can_flower.hosting.greeting import Greeting, Welcome
from can_flower.hosting.kit import LOOPBACK
from server_app.hosting.control import RUN_ROUTE, STATUS_ROUTE
from server_app.hosting.members import Member, Members
from server_app.hosting.offers import Offers

SECONDS_HELD = 10
"""A site waits at least twice as long for an answer."""
SMALL_BODY = 2**16
LARGE_BODIES = {superlink.PUSH: 2**20, superlink.PUSH_PART: 2**23}
"""In bytes. A reply is announced by a list of its parts, and each part, of at most 5 MiB, then comes on its own."""
ESTABLISHED = "01"


def refusal(text: str, status: int = 401) -> Response:
    return PlainTextResponse(text, status, {"connection": "close"})


def user_of(client: tuple[str, int], server: tuple[str, int]) -> int | None:
    """Return the id of the user on this host whose open connection this is. Linux lists a closed one as root's."""
    ends = [
        f"{int.from_bytes(socket.inet_aton(host), sys.byteorder):08X}:{port:04X}" for host, port in (client, server)
    ]
    rows = map(str.split, Path("/proc/net/tcp").read_text().splitlines())
    return next((int(row[7]) for row in rows if row[1:4] == [*ends, ESTABLISHED]), None)


class Gate:
    """The ASGI app on both ports."""

    def __init__(self, members: Members, offers: Offers, control_port: int) -> None:
        self.offers = offers
        self.members = members
        self.link = members.link
        self.control = (LOOPBACK, control_port)
        self.release = greeting.release()
        self._directories: dict[int, str] = {}
        self._own_connections: dict[int, object] = {}
        self._pushed = asyncio.Event()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.link.app(scope, receive, send)
        with suppress(ClientDisconnect):
            serve = self._serve_own_user if scope["server"] == self.control else self._serve_site
            if answer := await serve(Request(scope, receive), send):
                await answer(scope, receive, send)

    async def _serve_site(self, request: Request, send: Send) -> Response | None:
        """Pass a registered site's own request on, or return a refusal. No body is read before its sender is known."""
        route = request.scope["path"]
        member = self.members.by_identity.get(signatures.claimed_identity(request.headers))
        ahead = signatures.seconds_ahead(request.headers, member.key) if member else None
        if member is None or ahead is None:
            return refusal("This port serves only the sites whose keys are registered.")
        if request.method != "POST" or route not in {greeting.ROUTE, OFFER_ROUTE, PART_ROUTE, *superlink.SITE_ROUTES}:
            return refusal("A site may not ask for this.", 403)
        if timely := signatures.is_timely(ahead):
            request.state.claim(member.name)
            member.seen_at(request.client.host if request.client else "")
        else:
            member.set_problem(f"its clock is {abs(ahead):.0f} s {'ahead' if ahead > 0 else 'behind'}")
        if not (timely or route == greeting.ROUTE):
            return refusal(f"The request's time is {ahead:+.0f} s from the server's. Set the site's clock.")
        limit = LARGE_BODIES.get(route, SMALL_BODY)
        if (body := await _body_within(request, limit)) is None:
            return refusal(f"A request on this route may have at most {limit:,} bytes.", 413)
        if route == greeting.ROUTE:
            return self._welcome(body, member, ahead)
        if route in (OFFER_ROUTE, PART_ROUTE):
            return await self._deliver(route, body, member)
        if route in (superlink.PULL, superlink.PUSH) and not superlink.speaks_for(route, body, member.node):
            return refusal("This is not the site's own request.")
        if route == superlink.ACTIVATE:
            self.members.reset_node(member)
        elif route == superlink.PULL and not await self._hold(member, request.receive):
            return refusal("The site has asked again since.", 503)
        await self.link.app(request.scope, _replaying(body, request.receive), send)
        return None

    def _welcome(self, body: bytes, member: Member, ahead: float) -> Response:
        """Answer a greeting with what the site needs in order to check itself."""
        replaced = False
        if signatures.is_timely(ahead):
            with suppress(ValidationError):  # The site learns from the answer that its release is another.
                hello = Greeting.model_validate_json(body)
                member.set_problem(None if hello.release == self.release else f"it has release {hello.release!r}")
                replaced = not member.problem and self.members.is_replaced(member, hello)
        return JSONResponse(
            Welcome(release=self.release, site=member.name, ahead=ahead, replaced=replaced).model_dump()
        )

    async def _deliver(self, route: str, body: bytes, member: Member) -> Response:
        """Answer with a part of the model, or with its offer once that is new to the site."""
        try:
            request = (PartRequest if route == PART_ROUTE else Holding).model_validate_json(body)
        except ValidationError:
            return refusal("This request is malformed.", 400)
        if isinstance(request, PartRequest):
            part = self.offers.part(request)
            return refusal("That model is not offered.", 410) if part is None else Response(part)
        member.holding = request
        offer = await self.offers.newer_than(request.seen, SECONDS_HELD)
        return Response(offer.model_dump_json(), media_type="application/json") if offer else Response(status_code=204)

    async def _hold(self, member: Member, receive: Receive) -> bool:
        """Keep a pull open until there is a message, and return whether it is still the site's latest.

        Nobody listens to an earlier one, so that must get no message. A site that hangs up on its latest is offline.
        """
        member.pulls += 1
        number, node = member.pulls, member.node
        self.link.set_online(node, True)
        self.link.recover_lost_messages(node)
        waiting = asyncio.ensure_future(self._message_for(node))
        hung_up = asyncio.ensure_future(receive())
        done, _ = await asyncio.wait([waiting, hung_up], timeout=SECONDS_HELD, return_when=asyncio.FIRST_COMPLETED)
        waiting.cancel()
        hung_up.cancel()
        if number == member.pulls and hung_up in done:
            self.link.set_online(node, False)
            raise ClientDisconnect
        return number == member.pulls

    async def _message_for(self, node: int) -> None:
        while not self.link.has_message_for(node):
            await self._pushed.wait()

    async def _serve_own_user(self, request: Request, send: Send) -> Response | None:
        """Serve a request on the control port, if it comes from root or from the user who started `serve`."""
        route, client = request.scope["path"], request.scope["client"]
        if self._own_connections.get(client[1]) is not client:  # The same object for all requests of one connection.
            if user_of(client, self.control) not in (os.geteuid(), 0):
                return refusal("This port serves only the user who started `can-flower serve`.", 403)
            self._own_connections[client[1]] = client
        if route == STATUS_ROUTE:
            runs = [{"id": str(run), "directory": self._directories.get(run)} for run in self.link.runs()]
            await self.offers.follow()
            sites, offer = self.members.status(), self.offers.offer
            delivery = {"model": offer and offer.revision, "yet_to_see": self.members.yet_to_see(self.offers.digest)}
            return JSONResponse({"sites": sites, "runs": runs} | delivery)
        if route == RUN_ROUTE:
            await self._open_run(request, send)
            return None
        await self.link.app(request.scope, request.receive, send)
        if route in superlink.SERVER_PUSHES:
            self._pushed.set()
            self._pushed = asyncio.Event()
        return None

    async def _open_run(self, request: Request, send: Send) -> None:
        """Start a run and send its token. It lasts as long as the connection, so it ends however its command does."""
        directory = json.loads(await request.body())
        run, token = self.link.start_run()

        async def lines() -> AsyncIterator[str]:
            yield f"{token}\n"
            while True:
                await asyncio.sleep(SECONDS_HELD)
                self.link.keep_run_alive(run)

        self._directories[run] = directory
        say(f"A run has begun in {directory}.")
        try:
            await StreamingResponse(lines())(request.scope, request.receive, send)
        finally:
            self.link.stop_run(run)
            say(f"The run in {self._directories.pop(run)} has ended.")


async def _body_within(request: Request, limit: int) -> bytes | None:
    """Return a request's body, or ``None`` as soon as it is known to be longer than the limit."""
    if int(request.headers.get("content-length", 0)) > limit:
        return None
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > limit:
            return None
    return bytes(body)


def _replaying(body: bytes, receive: Receive) -> Receive:
    """Return a ``receive`` that gives a body which was read already, and then goes on with the real one."""
    unread = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
