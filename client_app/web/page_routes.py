"""The page, and the routes that only it calls."""

import base64
import hashlib
import io
import threading
from importlib.resources import files
from typing import Annotated, Any

from fastapi import APIRouter, HTTPException, Query
from fastapi.responses import HTMLResponse, Response
from PIL import Image
from pydantic import BaseModel, Field

from can_flower.data.folders import DECODERS
from can_flower.data.pictures import Within, decode
from can_flower.hosting.kit import Kit
from client_app.web import views
from client_app.web.decisions import Kind
from client_app.web.desk import Desk, StaleError
from client_app.web.overview import overview

SCRIPTS = ("common.js", "try.js", "label.js", "review.js", "site.js", "start.js")
MOST_SHOWN = 1000

Count = Annotated[int, Query(ge=1, le=MOST_SHOWN)]


class Decided(BaseModel):
    kind: Kind
    labels: dict[str, Annotated[str, Field(max_length=1000)] | None] = Field(min_length=1, max_length=MOST_SHOWN)
    """For each picture's id, the class that the person has seen and confirmed."""


class Undone(BaseModel):
    number: int


def routes(desk: Desk, kit: Kit | None, title: str) -> APIRouter:
    """Return the page's routes."""
    router, decoding = APIRouter(include_in_schema=False), threading.Semaphore(DECODERS)
    text, policy = _page()

    @router.get("/")
    async def page() -> Response:
        return HTMLResponse(text, headers={"content-security-policy": policy})

    @router.get("/page/state")
    def state() -> dict[str, Any]:
        return {"title": title} | (views.state(desk) if desk.models.served else {"model": None})

    @router.get("/page/inbox")
    def inbox(count: Count, unknown: bool = False) -> dict[str, Any]:
        return views.inbox(desk, count, only_unknown=unknown)

    @router.get("/page/review")
    def review(count: Count) -> dict[str, Any]:
        return views.review(desk, count)

    @router.get("/page/site")
    def site() -> dict[str, Any]:
        return overview(desk, kit)

    @router.get("/page/pictures/{identifier}")
    def picture(identifier: str, side: Annotated[int, Query(ge=16, le=1600)] = 320) -> Response:
        """Return a listed picture, encoded anew, so that no file's own bytes or metadata are ever sent."""
        try:
            path = desk.find(identifier).path
        except StaleError as error:
            raise HTTPException(404, str(error)) from None
        with decoding:
            pixels, _ = decode(path, Within(side), desk.models.current().predictor.bits, clip=True, rough=True)
        Image.fromarray(pixels).save(output := io.BytesIO(), "JPEG", quality=88)
        return Response(output.getvalue(), media_type="image/jpeg")

    @router.post("/page/decide")
    def decide(decided: Decided) -> dict[str, list[str]]:
        return {"warnings": desk.decide(decided.kind, decided.labels)}

    @router.post("/page/undo")
    def undo(undone: Undone) -> dict[str, list[str]]:
        return {"warnings": desk.undo(undone.number)}

    return router


def _page() -> tuple[str, str]:
    """Return the page as one file, and the policy that lets only its own style and script apply."""
    folder = files(__package__) / "page"
    style = (folder / "page.css").read_text("utf-8")
    script = "\n".join((folder / name).read_text("utf-8") for name in SCRIPTS)
    text = (folder / "page.html").read_text("utf-8")
    text = text.replace("<style></style>", f"<style>{style}</style>")
    text = text.replace("<script></script>", f"<script>{script}</script>")
    own = f"style-src {_hash_source(style)}; script-src {_hash_source(script)}; img-src blob: data:; connect-src 'self'"
    return text, f"default-src 'none'; {own}; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"


def _hash_source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
