"""A site's part in secure sums: its key, the keys that it has pinned, and the masks that it has used."""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from can_flower.errors import RefusalError
from can_flower.messages import Bundle, Payload
from can_flower.messages.exchange import Exchange
from can_flower.privacy.masking import add_masks, to_fixed_point
from can_flower.storage.files import write_atomically
from client_app.guard.policy import Policy
from client_app.site.context import Site


def masked(site: Site, request: Exchange, reply: Payload) -> Payload:
    """Return the reply as the site's masked part of a secure sum."""
    envelope, terms = site.envelope, site.envelope.masks
    assert terms
    summands = request.summands(reply)
    parts = {name: to_fixed_point(tensors, len(terms.keys), weight) for name, (tensors, weight) in summands.items()}
    total = [envelope.run, envelope.stage, site.task.index, request.kind, envelope.round, request.label()]
    context = claim_context(site.secrets, [*total, envelope.repeat, terms.part], terms.attempt, terms.keys, site.policy)
    tensors = [part[name] for _, part in sorted(parts.items()) for name in sorted(part)]
    keys = {name: bytes.fromhex(key) for name, key in terms.keys.items()}
    add_masks(tensors, site.name, own_key(site.secrets), keys, context)
    return Payload(bundles={name: Bundle.of(part) for name, part in parts.items()})


def own_key(folder: Path) -> X25519PrivateKey:
    """Return the site's masking key. It is made at first need, in a folder that only this user can open."""
    path = folder / "masks/private.key"
    if not path.exists():
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        write_atomically(path, X25519PrivateKey.generate().private_bytes_raw())
    return X25519PrivateKey.from_private_bytes(path.read_bytes())


def public_key(folder: Path) -> str:
    return own_key(folder).public_key().public_bytes_raw().hex()


def claim_context(home: Path, total: Any, attempt: str, keys: dict[str, str], policy: Policy | None) -> bytes:
    """Record a mask as used, and return what it derives from. No mask may hide two values. ``total`` names the sum."""
    name, sites = (hashlib.sha256(json.dumps(each, sort_keys=True).encode()).hexdigest() for each in (total, keys))
    path = home / "masks/used" / name[:2]
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a+") as record:
        record.seek(0)
        earlier = [line.split()[1:] for line in record if line.startswith(name)]
        if [sites, attempt] in earlier:
            raise RefusalError("the server asks for a mask that it has used before.")
        if policy and not policy.second_attempts and any(each[:1] != [sites] for each in earlier):
            raise RefusalError.by_policy("second_attempts", "it has given this sum already, with other sites")
        record.write(f"\n{name} {sites} {attempt}")  # The line starts afresh, even after one that a crash cut short.
        record.flush()
        os.fsync(record.fileno())
    return f"can-flower secure sum {name} {sites} {attempt}".encode()
