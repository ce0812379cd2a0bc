"""A site's part in secure sums: masking an answer, reading a census, and revealing the seed of its own mask."""

import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from can_flower.errors import RefusalError
from can_flower.messages import ANSWER, CENSUS, SEALED, Bundle, Payload, Tensors, under
from can_flower.messages.census import Census, Unmask
from can_flower.messages.exchange import Exchange, Expected, answers, checked, layout_of_a_sum
from can_flower.privacy import masking
from can_flower.storage.files import write_atomically
from client_app.guard.given_sums import GivenSums
from client_app.site.context import Site

Counted = TypeVar("Counted", bound=Census)

OWN_FIELDS = {
    *("site", "partition", "state", "checkpointed_state", "ledgers", "kept_ledgers"),
    *("digests", "exchange", "masks"),
}
"""The fields of the envelope that differ between the sites of one sum, or between its steps."""


def masked(answer: Callable[[Site, Exchange], Payload], site: Site, request: Exchange) -> Payload:
    """Return the site's answer as its masked part of a secure sum. A repeated message gets the same reply."""
    context, given = context_of(site, request), GivenSums(site)
    if earlier := given.reply_to(context):
        return earlier
    key, keys = _keys(site)
    summands = request.summands(answer(site, request))
    parts = {name: masking.to_fixed_point(each, len(keys), weight) for name, (each, weight) in summands.items()}
    words = [part[name] for _, part in sorted(parts.items()) for name in sorted(part)]
    seed = _own_seed(key, context)
    masking.add_masks(words, site.name, key, keys, context)
    masking.add_stream(words, seed)
    if isinstance(request, Census):
        bound = _census_bound(request, context, site.name, parts[ANSWER])
        sealed = [masking.seal(seed, key, other, bound) for other in keys.values()]
    else:
        holders = masking.neighbours(site.name, keys)
        shares = zip(holders, masking.split_seed(seed, len(holders)), strict=True)
        sealed = [masking.seal(share, key, keys[other], _share_bound(context, site.name)) for other, share in shares]
    parts[SEALED] = {"sealed": masking.as_words(b"".join(sealed)).view(-1, masking.SEALED_WORDS)}
    reply = Payload(bundles={name: Bundle.of(part) for name, part in parts.items()})
    given.record(context, request, reply)
    return reply


@answers(Unmask)
def unmask(site: Site, request: Unmask) -> Tensors:
    """Reveal the seed of the site's own mask on its last sum, and open its shares of lost neighbours' seeds."""
    context = GivenSums(site).reveal()
    key, keys = _keys(site)
    answer = {"seed": masking.as_words(_own_seed(key, context))}
    for lost, sealed in request.sealed.items():
        if lost not in masking.neighbours(site.name, keys):
            raise RefusalError("the server asks for the seed of a site that is not its neighbour in the sum.")
        share = _opened(bytes.fromhex(sealed), key, keys[lost], _share_bound(context, lost))
        answer[f"share/{lost}"] = masking.as_words(share)
    return answer


def census_total(site: Site, census: Counted, count: Callable[[Site, Counted], Tensors]) -> Tensors:
    """Return the total of a census over the sites of this sum. Without masks, that is the site's own ``count``."""
    if not site.envelope.masks:
        return count(site, census)
    key, keys = _keys(site)
    context, layout = context_of(site, census), census.layout()
    rows = len(keys) if census.verified else 1
    expected = {f"words/{name}": Expected((rows, *each.shape), torch.int64) for name, each in layout.items()}
    expected["seeds"] = Expected((len(keys), masking.SEALED_WORDS), torch.int64)
    if not (bundle := site.request.bundles.get(CENSUS + census.name)):
        raise RefusalError(f"the server has not relayed the census {census.name!r}.")
    relayed = checked(bundle.tensors(), expected)
    words = under("words/", relayed)
    total = {name: each.sum(0) for name, each in words.items()}
    for place, (sender, public) in enumerate(keys.items()):
        own_words = {name: each[place] for name, each in words.items()} if census.verified else {}
        bound = _census_bound(census, context, sender, own_words)
        seed = _opened(masking.as_bytes(relayed["seeds"][place]), key, public, bound)
        masking.add_stream(total.values(), seed, subtract=True)
    summed = layout_of_a_sum(layout, len(keys))
    return checked(masking.from_fixed_point(total, summed), summed)


def context_of(site: Site, request: Exchange) -> bytes:
    """Return the digest of all that the sites of one attempt are asked. Their masks cancel only if it is the same."""
    terms = site.envelope.masks
    assert terms
    common = site.envelope.model_dump(mode="json", exclude=OWN_FIELDS)
    fields = [common, terms.attempt, terms.keys, request.digest()]
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).digest()


def own_key(folder: Path) -> X25519PrivateKey:
    """Return the site's masking key. It is made at first need, in a folder that only this user can open."""
    return X25519PrivateKey.from_private_bytes(_own_key_bytes(folder))


def public_key(folder: Path) -> str:
    return own_key(folder).public_key().public_bytes_raw().hex()


def _own_key_bytes(folder: Path) -> bytes:
    path = folder / "masks/private.key"
    if not path.exists():
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        write_atomically(path, X25519PrivateKey.generate().private_bytes_raw())
    return path.read_bytes()


def _keys(site: Site) -> tuple[bytes, dict[str, bytes]]:
    """Return the site's private key, and the public keys of the sum's sites in order of name."""
    if not (terms := site.envelope.masks):
        raise RefusalError("the server asks about masks, and names no sum.")
    return _own_key_bytes(site.secrets), {name: bytes.fromhex(key) for name, key in sorted(terms.keys.items())}


def _own_seed(key: bytes, context: bytes) -> bytes:
    return masking.derive(key, b"own mask" + context, masking.SEED_BYTES)


def _share_bound(context: bytes, sender: str) -> bytes:
    return b"share" + context + sender.encode()


def _census_bound(census: Census, context: bytes, sender: str, words: Tensors) -> bytes:
    """Return what a census's seed is sealed together with: the attempt, the sender, and if verified its answer."""
    answer = b"".join(masking.as_bytes(words[name]) for name in sorted(words)) if census.verified else b""
    return b"census" + context + hashlib.sha256(answer).digest() + sender.encode()


def _opened(sealed: bytes, key: bytes, sender: bytes, bound: bytes) -> bytes:
    try:
        return masking.unseal(sealed, key, sender, bound)
    except InvalidTag:
        raise RefusalError("what the server relays is not what its peers have sent for this request.") from None
