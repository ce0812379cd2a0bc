"""A kit's list of peers, and the two signatures that tie a masking key to it.

The federation's signer admits a site by signing its name and its kit's key. The site signs its masking key with that
key. So a site can check a peer that was added after its own kit was written, and one that has a new masking key.
"""

import json
from base64 import b64decode, b64encode
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Self

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import load_ssh_public_key
from pydantic import BaseModel, ValidationError

from can_flower.errors import InputError
from can_flower.hosting import keys
from can_flower.messages.envelope import KeyProof

ADMISSION, MASKING_KEY = "can-flower admission", "can-flower masking key"
"""What a signature is for, so that none can stand for another."""
REMEMBERED_SIGNATURES = 4096


class Peer(BaseModel):
    key: str
    """The public half of its kit's key, as in a .pub file."""
    admission: str
    """The signer's signature on its name and that key."""


class PeerList(BaseModel):
    """What peers.json holds. It has no secret, and is the same for every site."""

    signer: str
    """The public key whose admissions count."""
    sites: dict[str, Peer]

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            return cls.model_validate_json(path.read_bytes())
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        except ValidationError:
            raise InputError(f"{path} is not a list of peers. `can-flower federation peers` writes one.") from None

    @classmethod
    def signed(cls, signer: keys.PrivateKey, sites: Mapping[str, keys.PublicKey]) -> Self:
        """Return a list that admits these sites."""
        texts = {name: _text(key) for name, key in sites.items()}
        peers = {name: Peer(key=key, admission=_sign(signer, ADMISSION, name, key)) for name, key in texts.items()}
        return cls(signer=_text(signer.public_key()), sites=peers)

    def as_bytes(self) -> bytes:
        return f"{self.model_dump_json(indent=1)}\n".encode()

    def vouches_for(self, name: str, masking_key: str, proof: KeyProof) -> bool:
        """Return whether a site that is listed here, or that the signer has admitted, has signed this masking key."""
        listed = name in self.sites and self.sites[name].key == proof.site_key
        if not (listed or _is_signed(self.signer, proof.admission, ADMISSION, name, proof.site_key)):
            return False
        return _is_signed(proof.site_key, proof.signature, MASKING_KEY, name, masking_key)


def prove(name: str, masking_key: str, site_key: keys.PrivateKey, peers: PeerList | None) -> KeyProof:
    """Sign a site's masking key, and add the site's admission if its list has one."""
    own = peers.sites.get(name) if peers else None
    return KeyProof(
        site_key=_text(site_key.public_key()),
        admission=own.admission if own else "",
        signature=_sign(site_key, MASKING_KEY, name, masking_key),
    )


def _text(key: keys.PublicKey) -> str:
    return keys.public_text(key).decode().strip()


def _sign(key: keys.PrivateKey, *statement: str) -> str:
    """Sign a statement. The signature is the same each time (RFC 6979), so a restart changes no request."""
    algorithm = ec.ECDSA(hashes.SHA256(), deterministic_signing=True)
    return b64encode(key.sign(json.dumps(statement).encode(), algorithm)).decode()


@lru_cache(REMEMBERED_SIGNATURES)
def _is_signed(key: str, signature: str, *statement: str) -> bool:
    try:
        public = load_ssh_public_key(key.encode())
        if not isinstance(public, keys.PublicKey):
            return False
        public.verify(b64decode(signature), json.dumps(statement).encode(), ec.ECDSA(hashes.SHA256()))
    except (InvalidSignature, UnsupportedAlgorithm, ValueError):
        return False
    return True
