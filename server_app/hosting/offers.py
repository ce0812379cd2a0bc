"""The model that `serve` offers the sites: that of the run which the kit names, whenever that run is finished.

It follows the run's files, so an edit or ``undo`` reaches the sites with no code of its own.
"""

import asyncio
import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from can_flower.console import say, warn
from can_flower.errors import InputError
from can_flower.hosting.delivery import Offer, PartRequest, pieces_of
from can_flower.hosting.kit import OFFERED_RUN, Kit
from can_flower.storage.edition import MODEL_FILE
from can_flower.storage.files import stamp, write_atomically
from server_app.runs.editions import edition_in
from server_app.runs.state import CHECKPOINT, MANIFEST, Checkpoint, read_document

OWN_PLACES = {"source": "folders", "path": None, "public": None}
"""What an offer has in place of the settings that name the server's folders."""


def offer_run(kit: Kit, run: Path) -> None:
    """Make this the run whose model the sites get."""
    write_atomically(kit.path / OFFERED_RUN, bytes(run))


class Offers:
    """Keeps the offered file open, so that it can still be fetched while an ``extend`` writes newer ones."""

    def __init__(self, kit: Kit) -> None:
        self.note = kit.path / OFFERED_RUN
        self.offer: Offer | None = None
        self.digest: str | None = None
        self._file: BinaryIO | None = None
        self._stamps: object = None
        self._fault = ""
        self._looking = asyncio.Lock()
        self._changed = asyncio.Event()

    async def follow(self) -> None:
        """Look at the run's files, and offer its model if that is new and finished."""
        async with self._looking:
            if not self.note.exists():
                return
            run = Path(os.fsdecode(self.note.read_bytes()))
            stamps = [stamp(run / name) for name in (MODEL_FILE, MANIFEST, CHECKPOINT)]
            if stamps == self._stamps:
                fault, self._fault = self._fault, ""
                if fault:  # Only now, since an edit puts its files in place one by one.
                    warn(f"The sites get no model from {run}: {fault}")
                return
            self._stamps, self._fault = stamps, ""
            try:
                if found := await asyncio.to_thread(_finished_model, run):
                    self._replace(*found, run)
            except (InputError, OSError) as error:
                self._fault = str(error)

    async def newer_than(self, seen: str | None, seconds: float) -> Offer | None:
        """Return the offer as soon as it is another than this one, or ``None`` after so long."""
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.digest in (None, seen):
                    await self._changed.wait()
                return self.offer
        return None

    def part(self, request: PartRequest) -> bytes | None:
        """Return some bytes of the offered model, or ``None`` if another is offered by now."""
        if not (self.offer and self._file and self.offer.revision == request.revision):
            return None
        return os.pread(self._file.fileno(), request.length, request.start)

    def _replace(self, offer: Offer, file: BinaryIO, run: Path) -> None:
        if not self.offer or self.offer.revision != offer.revision:
            say(f"The sites are offered the model {offer.revision[:12]}, from {run}.")
        if self._file:
            self._file.close()
        self.offer, self.digest, self._file = offer, offer.digest, file
        self._changed.set()
        self._changed = asyncio.Event()


def _finished_model(run: Path) -> tuple[Offer, BinaryIO] | None:
    """Open the run's model, if the run is finished. Only then does its checkpoint have the file's hash."""
    if not (revision := read_document(run / CHECKPOINT, Checkpoint).files.get(MODEL_FILE)):
        return None
    edition = edition_in(run)
    edition.data = edition.data.model_copy(update=OWN_PLACES)
    file = (run / MODEL_FILE).open("rb")
    if hashlib.file_digest(file, "sha256").hexdigest() != revision:
        file.close()
        raise InputError(f"{MODEL_FILE} is not the file that the run has written. Restore it from a backup.")
    return Offer(revision=revision, pieces=list(pieces_of(file)), edition=edition), file
