"""A joined site's side of delivery: it keeps the newest model that the server offers in its kit."""

import hashlib
import shutil
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import httpx
from pydantic import BaseModel, ValidationError

from can_flower.console import say, warn
from can_flower.data.resources import format_bytes, memory_limit
from can_flower.errors import InputError
from can_flower.hosting import keys
from can_flower.hosting import kit as files
from can_flower.hosting.delivery import (
    OFFER_ROUTE,
    PART_BYTES,
    PART_ROUTE,
    Holding,
    Offer,
    PartRequest,
    Piece,
    pieces_of,
)
from can_flower.hosting.flower import signatures
from can_flower.hosting.kit import Kit
from can_flower.storage.edition import MODEL_FILE
from can_flower.storage.files import file_digest, stamp, write_atomically
from can_flower.storage.model_file import parse_model
from client_app.guard.outbound import log_event
from client_app.site.decoded import NETWORKS

SECONDS_TO_ANSWER = 60
SECONDS_BETWEEN_TRIES = 2
SECONDS_AFTER_A_REFUSAL = 60
COPIES_IN_MEMORY = 3

Post = Callable[[str, BaseModel], bytes]
"""Sends the server a request on a route, and returns the body of its answer."""


def keep_receiving(kit: Kit, key: keys.PrivateKey, state: Path) -> None:
    """Take each model that the server offers, for ever. The SuperNode tells of a server that cannot be reached."""
    with httpx.Client(base_url=f"https://{kit.address}", verify=kit.trust(), timeout=SECONDS_TO_ANSWER) as client:

        def post(route: str, body: BaseModel) -> bytes:
            return client.post(route, json=body.model_dump(), headers=signatures.sign(key)).raise_for_status().content

        receiver = Receiver(kit, state, post)
        while True:
            try:
                receiver.ask()
            except (httpx.HTTPError, OSError, ValidationError):
                time.sleep(SECONDS_BETWEEN_TRIES)


class Receiver:
    """Puts an offered model together, from the tensors that the site has and those that it fetches."""

    def __init__(self, kit: Kit, state: Path, post: Post) -> None:
        self.kit, self.post = kit, post
        self.model = kit.path / MODEL_FILE
        self.networks = state / NETWORKS
        self._holding = Holding()
        self._stamps: object = None
        self._refused: str | None = None
        self._refused_at = 0.0

    def ask(self) -> None:
        """Tell the server what the kit holds, and take the offer if it answers with one."""
        holding = self._held()
        if self._refused and time.monotonic() < self._refused_at + SECONDS_AFTER_A_REFUSAL:
            holding = holding.model_copy(update={"seen": self._refused})
        if not (answer := self.post(OFFER_ROUTE, holding)):
            return
        offer = Offer.model_validate_json(answer)
        try:
            self._take(offer, is_new=offer.revision != holding.revision)
        except (InputError, OSError) as error:
            if offer.digest != self._refused:
                warn(f"The offered model is not taken, so the kit keeps what it has: {error}")
            self._refused, self._refused_at = offer.digest, time.monotonic()

    def _held(self) -> Holding:
        """Return what the kit holds. A model that was damaged or deleted there is not held, and so comes again."""
        stamps = [stamp(self.model), stamp(self.kit.path / files.OFFER)]
        if stamps != self._stamps:
            self._stamps = stamps
            self._holding = Holding(revision=file_digest(self.model) if stamps[0] else None)
            with suppress(InputError):
                offer = Offer.taken_by(self.kit)
                self._holding.seen = offer.digest if offer.revision == self._holding.revision else None
        return self._holding

    def _take(self, offer: Offer, *, is_new: bool) -> None:
        if is_new:
            content, fetched = self._assembled(offer)
            description, weights = parse_model(content, "it")
            if not all(each.isfinite().all() for each in weights.values()):
                raise InputError("it holds NaN or infinity.")
            write_atomically(self.model, content)
            classes = len(description.get("classes", ()))
            log_event(self.kit.path / files.AUDIT, "model", revision=offer.revision, classes=classes, fetched=fetched)
            say(f"Received the model of {offer.edition.time}, with {classes:,} classes: {self.model}")
        write_atomically(self.kit.path / files.OFFER, offer.model_dump_json().encode())
        shutil.rmtree(self.networks, ignore_errors=True)

    def _assembled(self, offer: Offer) -> tuple[bytes, int]:
        """Return the offered file, and how many of its bytes were fetched."""
        size = max((piece.start + piece.length for piece in offer.pieces), default=0)
        if COPIES_IN_MEMORY * size > memory_limit():
            raise InputError(f"it has {format_bytes(size)}, which is too much for this host's memory.")
        content = bytearray(size)
        lacking = list(offer.pieces)
        for path in (self.model, *sorted(self.networks.glob("*"))):
            with suppress(OSError, ValueError):
                lacking = _fill_from(path, content, lacking)
        for span in _spans(lacking):
            for start in span[::PART_BYTES]:
                part = PartRequest(revision=offer.revision, start=start, length=min(PART_BYTES, span.stop - start))
                content[start : start + part.length] = self.post(PART_ROUTE, part)[: part.length]
        if hashlib.sha256(content).hexdigest() != offer.revision:
            raise InputError("it has arrived damaged.")
        return bytes(content), sum(piece.length for piece in lacking)


def _fill_from(path: Path, content: bytearray, wanted: list[Piece]) -> list[Piece]:
    """Copy the pieces that a file has into their places, and return the others."""
    with path.open("rb") as file:
        own = {piece.digest: piece for piece in pieces_of(file)}
        for piece in wanted:
            if piece.digest in own:
                file.seek(own[piece.digest].start)
                content[piece.start : piece.start + piece.length] = file.read(piece.length)
    return [piece for piece in wanted if piece.digest not in own]


def _spans(pieces: Iterable[Piece]) -> list[range]:
    """Join the pieces that lie end to end, so that many small tensors take one request."""
    spans: list[range] = []
    for piece in pieces:
        start = spans.pop().start if spans and spans[-1].stop == piece.start else piece.start
        spans.append(range(start, piece.start + piece.length))
    return spans
