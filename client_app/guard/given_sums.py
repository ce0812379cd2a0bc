"""A site's record of its masked sums, so that no mask hides two values and no two sums show one site's part."""

import hashlib
import json
import os
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from can_flower.data.marks import HASH, hashes_of
from can_flower.errors import RefusalError
from can_flower.messages import Payload
from can_flower.messages.census import Census
from can_flower.messages.exchange import Exchange
from can_flower.storage.files import BundleStore, write_atomically
from client_app.site.context import Site

WHATEVER_IT_HOLDS = np.array([b"*"], HASH)
"""Stands for the images of a sum that is known by its very request."""
NOISY = "noisy "
"""Starts the subject of a noisy answer. No policy lets one regroup: the sums' difference has too little noise."""


class LastSum(BaseModel):
    """The masked reply that a site gave last."""

    context: str
    keys: dict[str, str]
    subject: str | None
    """What the images were summed for. A census has none, and is never unmasked."""
    images: str
    """Their hashes."""
    state: str | None
    ledger: str | None = None
    bundles: dict[str, str]


class GivenSums:
    """Two sums over the same images, one with a site and one without it, would show that site's part.

    So a site with a policy notes the other sites of every sum whose seed it reveals, and refuses those images to a sum
    with any others.
    """

    def __init__(self, site: Site) -> None:
        self.site = site
        self.deployed = bool(site.node.name)
        self.keys = site.envelope.masks.keys if site.envelope.masks else {}
        self._last_path = site.received.directory / "last sum.json"
        self._replies = BundleStore(site.received.directory / "last sum", durable=False)

    def reply_to(self, context: bytes) -> Payload | None:
        """Return the reply that the site has already given under these masks, or ``None`` if it has not used them."""
        if context.hex() not in _read_text(self._used(context)):
            return None
        last = self._last()
        stored = last.bundles if last and last.context == context.hex() else {}
        bundles = {name: bundle for name, digest in stored.items() if (bundle := self._replies.get(digest))}
        if not (last and stored) or len(bundles) < len(stored):
            raise RefusalError("the server asks for a mask that it has used before.")
        self.site.receipt.state, self.site.receipt.ledger = last.state, last.ledger
        return Payload(bundles=bundles)

    def record(self, context: bytes, request: Exchange, reply: Payload) -> None:
        """Note a masked reply before it leaves, or refuse it. Only a deployed site can be asked for it again."""
        subject, images = self._subject_of(request)
        if subject and (policy := self.site.policy):
            self._require_same_sites(subject, images)
            if not policy.second_attempts:
                self._require_same_sites(subject, images, "attempted")
                self._bind(subject, images, "attempted")
        bundles = {name: self._replies.put(each) for name, each in reply.bundles.items()} if self.deployed else {}
        self._replies.keep_only(bundles.values())
        last = LastSum(
            context=context.hex(),
            keys=self.keys,
            subject=subject,
            images=images.tobytes().hex(),
            state=self.site.receipt.state,
            ledger=self.site.receipt.ledger,
            bundles=bundles,
        )
        write_atomically(self._last_path, last.model_dump_json().encode(), durable=False)
        _append(self._used(context), f"\n{context.hex()}".encode(), durable=self.deployed)

    def reveal(self) -> bytes:
        """Return the context of the last sum, once its sites are on record."""
        last = self._last()
        if not last or last.subject is None or last.keys != self.keys:
            raise RefusalError("the server asks for the seed of a sum that it has not just given.")
        if self.site.policy:
            images = np.frombuffer(bytes.fromhex(last.images), HASH)
            self._require_same_sites(last.subject, images)
            self._bind(last.subject, images, "revealed")
        return bytes.fromhex(last.context)

    def release(self, pictures: np.ndarray) -> None:
        """Let these pictures enter sums with any sites. Their own site has asked to show their total, by leaving."""
        for path in self.site.secrets.glob("masks/*/*/[!.]*"):
            if np.isin(recorded := _hashes_in(path), pictures.view(HASH)).any():
                write_atomically(path, recorded[~np.isin(recorded, pictures.view(HASH))].tobytes())

    def _subject_of(self, request: Exchange) -> tuple[str | None, np.ndarray]:
        if isinstance(request, Census):
            return None, WHATEVER_IT_HOLDS
        if self.site.release:
            return NOISY + self.site.release, WHATEVER_IT_HOLDS
        if not (subject := request.subject()):
            moment = [self.site.envelope.session, self.site.envelope.first_task] if request.is_stocktaking else []
            return json.dumps([request.digest(), self.site.task.cells, *moment]), WHATEVER_IT_HOLDS
        if not self.site.policy:
            return subject, WHATEVER_IT_HOLDS
        if self.site.amended is not None:  # A picture may change again, in later years and among other sites.
            return f"{subject} {self.site.envelope.ledgers.get(self.site.name)}", self.site.amended.view(HASH)
        images = self.site.summed_images
        pixels = images.pixels.cpu().numpy()
        return subject, hashes_of(pixels[row] for row in images.rows.tolist())

    def _require_same_sites(self, subject: str, images: np.ndarray, record: str = "revealed") -> None:
        assert self.site.policy
        if record == "revealed" and self.site.policy.regrouping and not subject.startswith(NOISY):
            return
        own = self._path(subject, record)
        others = (_hashes_in(path) for path in own.parent.glob("*") if path != own)
        if not any(np.isin(images, earlier).any() for earlier in others):
            return
        if record == "attempted":
            raise RefusalError.by_policy("second_attempts", "it has given this sum already, with other sites")
        raise RefusalError.by_policy(
            "regrouping",
            "its images were in such a sum with other sites, and the difference would show one site's part. "
            "Use the same sites, extend the earlier run, or have the site set `regrouping: true`",
        )

    def _bind(self, subject: str, images: np.ndarray, record: str) -> None:
        path = self._path(subject, record)
        write_atomically(path, np.union1d(_hashes_in(path), images).astype(HASH).tobytes())

    def _path(self, subject: str, record: str) -> Path:
        """Return the file of the images that were summed for a subject with this sum's sites."""
        names = (hashlib.sha256(json.dumps(each).encode()).hexdigest()[:32] for each in (subject, sorted(self.keys)))
        return self.site.secrets.joinpath("masks", record, *names)

    def _used(self, context: bytes) -> Path:
        return self.site.secrets / "masks/used" / context.hex()[:2]

    def _last(self) -> LastSum | None:
        return LastSum.model_validate_json(text) if (text := _read_text(self._last_path)) else None


def _read_text(path: Path) -> str:
    return path.read_text() if path.exists() else ""


def _hashes_in(path: Path) -> np.ndarray:
    return np.frombuffer(path.read_bytes() if path.exists() else b"", HASH)


def _append(path: Path, line: bytes, *, durable: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as file:
        file.write(line)
        if durable:
            file.flush()
            os.fsync(file.fileno())
