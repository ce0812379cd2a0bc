"""The sites with which this one masks its sums, and how many of them it can rely on for their share of the noise."""

import hashlib
import json
import textwrap
from collections.abc import Mapping
from pathlib import Path

from can_flower.console import say
from can_flower.errors import RefusalError
from can_flower.hosting import keys
from can_flower.hosting.peers import PeerList, prove
from can_flower.messages.envelope import KeyProof, Masks
from can_flower.storage.files import write_json
from client_app.guard.masks import public_key
from client_app.site.context import Site


def admit_group(site: Site, masks: Masks) -> int:
    """Refuse a sum with keys that are not the peers', and return how many of its sites are vouched for.

    The site itself always is. Keys that it can only pin at first sight may be the server's own, so they do not count.
    """
    if masks.keys.get(site.name) != public_key(site.secrets):
        raise RefusalError("the server has another masking key for it than its own.")
    if len(set(masks.keys.values())) < len(masks.keys):
        raise RefusalError("each site of a secure sum needs a key of its own.")
    others = {name: key for name, key in masks.keys.items() if name != site.name}
    if site.policy and site.policy.peers:
        _require_in_policy(site.policy.peers, others)
    elif site.node.peers:
        _require_signed(PeerList.read(site.node.peers), others, masks.proofs)
    elif site.node.name:
        require_pinned(site.secrets, others)
    return len(masks.keys) if knows_peers(site) else 1


def knows_peers(site: Site) -> bool:
    """Return whether the site knows its peers from anyone but the server. A simulated site has nobody to distrust."""
    return bool(site.node.peers or (site.policy and site.policy.peers) or not site.node.name)


def own_proof(site: Site) -> KeyProof | None:
    """Return what shows the other sites that the masking key is this site's, if it has a kit's key to sign with."""
    node = site.node
    if not node.key:
        return None
    peers = PeerList.read(node.peers) if node.peers else None
    return prove(site.name, public_key(site.secrets), keys.read_private(node.key), peers)


def fingerprint(key: str) -> str:
    return "-".join(textwrap.wrap(hashlib.sha256(bytes.fromhex(key)).hexdigest()[:32], 4))


def own_fingerprint(folder: Path) -> str:
    return fingerprint(public_key(folder))


def require_pinned(folder: Path, others: Mapping[str, str]) -> None:
    """Pin each masking key that is new, and refuse one that has changed."""
    path = folder / "masks/peers.json"
    pinned = json.loads(path.read_bytes()) if path.exists() else {}
    seen = {name: fingerprint(key) for name, key in others.items()}
    for name in (name for name in seen if pinned.get(name, seen[name]) != seen[name]):
        raise RefusalError(
            f"the masking key of {name} has changed, to {seen[name]}. If {name} confirms that, list it under `peers` "
            "in the policy, or delete the pinned keys, masks/peers.json in the state folder."
        )
    if new := sorted(seen.keys() - pinned.keys()):
        write_json(path, pinned | seen)
        say("\n".join(f"Pinned the masking key of {name}: {seen[name]}" for name in new))


def _require_in_policy(listed: Mapping[str, str], others: Mapping[str, str]) -> None:
    for name, key in others.items():
        if listed.get(name) != fingerprint(key).replace("-", ""):
            raise RefusalError.by_policy("peers", f"it does not list {name} with the fingerprint {fingerprint(key)}")


def _require_signed(peers: PeerList, others: Mapping[str, str], proofs: Mapping[str, KeyProof]) -> None:
    for name, key in others.items():
        if name not in proofs or not peers.vouches_for(name, key, proofs[name]):
            raise RefusalError(
                f"the masking key of {name} is not signed by one of its kit's peers. If {name} belongs to the "
                "federation, its kit needs the peers.json that `can-flower federation peers` writes."
            )
