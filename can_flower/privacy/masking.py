"""Secure sums in 64-bit fixed point (Bonawitz et al., CCS 2017), with masks between neighbours (Bell et al., CCS 2020).

Each pair of neighbours shares a mask that one adds and the other subtracts, so those cancel in the sum over all sites.
Each site also adds a mask of its own, and reveals its seed only once every site has answered.
"""

import os
from collections.abc import Collection, Iterable, Mapping
from functools import lru_cache

import numpy as np
import torch
from Crypto.Protocol.SecretSharing import Shamir
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from torch import Tensor

from can_flower.console import warn
from can_flower.errors import NotFiniteError
from can_flower.messages import Tensors
from can_flower.messages.exchange import Layout

STEP = 2.0**-28
"""Of floating numbers. Integers are summed as they are."""
CHUNK = 2**15
"""Words of a stream at a time, which stay in the CPU's cache."""
REACH = 2
"""A site's neighbours are so many on either side, in a ring of the sites by name."""
SEED_BYTES = NONCE_BYTES = 16
SEALED_WORDS = 6
"""The length of a sealed seed: a nonce, the seed and a tag."""

_ZEROS = memoryview(bytes(8 * CHUNK))


def to_fixed_point(tensors: Tensors, sites: int, weight: int = 1) -> Tensors:
    """Return the tensors times a weight, as integers that are clipped to the range of a sum over so many sites.

    A refusal would tell the server how large one site's numbers are.
    """
    fixed, limit = {}, range_of(sites)
    for name, tensor in tensors.items():
        scale = weight / STEP if tensor.is_floating_point() else weight
        largest = max(abs(float(each)) for each in tensor.aminmax()) if tensor.numel() else 0
        if not largest * scale < limit:
            if not tensor.isfinite().all():
                raise NotFiniteError(f"{name} holds NaN or infinity")
            warn(f"{name} holds a number beyond {limit / scale:.3g}, the range of secure sums, and is clipped.")
            scaled = tensor.double().mul(scale).round_().clamp_(-limit, limit)
        else:
            wide = torch.float64 if tensor.is_floating_point() else torch.int64
            scaled = tensor.to(wide, copy=True).mul_(scale).round_()
        fixed[name] = scaled.long().contiguous()
    return fixed


def range_of(sites: int) -> float:
    """Return the largest integer that one of so many sites may add to a sum."""
    return 2**62 / sites


def seems_clipped(total: Tensors, sites: int) -> bool:
    """Return whether a sum has a number so near one site's limit, or beyond it, that a site may have clipped it."""
    extremes = (each for tensor in total.values() if tensor.numel() for each in tensor.aminmax())
    return any(abs(int(each)) > range_of(sites) / 2 for each in extremes)


def from_fixed_point(total: Tensors, layout: Layout, divisor: int = 1) -> Tensors:
    """A sum, or with a divisor a mean, in the layout's types."""

    def restored(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if dtype.is_floating_point:
            return tensor.double().mul_(STEP / divisor).to(dtype)
        return tensor if divisor == 1 else (tensor.double() / divisor).round().to(dtype)

    return {name: restored(tensor, layout[name].dtype or torch.float32) for name, tensor in total.items()}


def neighbours(site: str, sites: Collection[str]) -> list[str]:
    """Return the sites with which this one shares masks, in order of name. Among five or fewer, that is all others."""
    ring = sorted(sites)
    place = ring.index(site)
    return sorted({ring[(place + step) % len(ring)] for step in range(-REACH, REACH + 1)} - {site})


def add_masks(fixed: list[Tensor], site: str, key: bytes, keys: Mapping[str, bytes], context: bytes) -> None:
    """Add the masks that a site shares with its neighbours, in place. Of each pair, the first by name adds theirs."""
    for other in neighbours(site, keys):
        add_stream(fixed, derive(_shared_secret(key, keys[other]), b"mask" + context), subtract=other < site)


def add_stream(fixed: Iterable[Tensor], secret: bytes, *, subtract: bool = False) -> None:
    """Add the random words that a secret stands for, in place."""
    cipher = Cipher(algorithms.ChaCha20(derive(secret, b"stream"), bytes(16)), mode=None).encryptor()
    apply = np.subtract if subtract else np.add
    stream = np.empty(CHUNK, "<u8")
    for words in (tensor.numpy().reshape(-1).view(np.uint64) for tensor in fixed):
        for part in (words[start : start + CHUNK] for start in range(0, len(words), CHUNK)):
            cipher.update_into(_ZEROS[: part.nbytes], stream.data.cast("B"))
            apply(part, stream[: len(part)], out=part)


def derive(secret: bytes, purpose: bytes, length: int = 32) -> bytes:
    """Return a key for one purpose, from which nothing follows about the secret."""
    return HKDF(SHA256(), length=length, salt=None, info=purpose).derive(secret)


def seal(seed: bytes, key: bytes, recipient: bytes, bound: bytes) -> bytes:
    """Encrypt a seed for the holder of a public key. It opens only together with the same ``bound`` bytes."""
    nonce = os.urandom(NONCE_BYTES)
    return nonce + _pair_cipher(key, recipient).encrypt(nonce, seed, bound)


def unseal(sealed: bytes, key: bytes, sender: bytes, bound: bytes) -> bytes:
    """Return a sealed seed, or raise ``InvalidTag`` if the sender did not seal it so."""
    return _pair_cipher(key, sender).decrypt(sealed[:NONCE_BYTES], sealed[NONCE_BYTES:], bound)


def shares_needed(holders: int) -> int:
    """Return how many of a seed's shares give it back: more than half."""
    return holders // 2 + 1


def split_seed(seed: bytes, holders: int) -> list[bytes]:
    """Return Shamir's shares of a seed."""
    return [share for _, share in Shamir.split(shares_needed(holders), holders, seed, ssss=False)] if holders else []


def join_seed(shares: Mapping[int, bytes], holders: int) -> bytes | None:
    """Return the seed from its shares by their place among the holders, or ``None`` if they are too few."""
    needed = shares_needed(holders)
    numbered = [(place + 1, share) for place, share in shares.items()]
    return Shamir.combine(numbered[:needed], ssss=False) if len(numbered) >= needed else None


def as_words(data: bytes) -> Tensor:
    """Return bytes as the 64-bit words in which they travel."""
    return torch.from_numpy(np.frombuffer(data, "<i8").copy())


def as_bytes(words: Tensor) -> bytes:
    return words.numpy().tobytes()


@lru_cache(maxsize=2**14)
def _shared_secret(key: bytes, other: bytes) -> bytes:
    return X25519PrivateKey.from_private_bytes(key).exchange(X25519PublicKey.from_public_bytes(other))


@lru_cache(maxsize=2**14)
def _pair_cipher(key: bytes, other: bytes) -> AESGCM:
    return AESGCM(derive(_shared_secret(key, other), b"seal"))
