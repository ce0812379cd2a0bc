"""Pairwise masks in 64-bit fixed point, which cancel in the sum over all sites."""

from collections.abc import Mapping

import numpy as np
import torch
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from torch import Tensor

from can_flower.errors import LayoutError, NotFiniteError
from can_flower.messages import Tensors
from can_flower.messages.exchange import Layout

STEP = 2.0**-28
"""Of floating numbers. Integers are summed as they are."""
CHUNK = 2**15
"""Words of a stream at a time, which stay in the CPU's cache."""


def to_fixed_point(tensors: Tensors, sites: int, weight: int = 1) -> Tensors:
    """The tensors times a weight, as integers that are small enough for a sum over so many sites."""
    fixed = {}
    for name, tensor in tensors.items():
        scale = weight / STEP if tensor.is_floating_point() else weight
        largest = max(abs(float(each)) for each in tensor.aminmax()) if tensor.numel() else 0
        if not largest * scale < 2**62 / sites:
            if not tensor.isfinite().all():
                raise NotFiniteError(f"{name} holds NaN or infinity")
            raise LayoutError(f"{name} holds a number beyond {2**62 / sites / scale:.3g}, the range of secure sums")
        scaled = tensor.double().mul(scale).round_() if tensor.is_floating_point() else tensor.long() * weight
        fixed[name] = scaled.long().contiguous()
    return fixed


def from_fixed_point(total: Tensors, layout: Layout, divisor: int = 1) -> Tensors:
    """A sum, or with a divisor a mean, in the layout's types."""

    def restored(tensor: Tensor, dtype: torch.dtype) -> Tensor:
        if dtype.is_floating_point:
            return tensor.double().mul_(STEP / divisor).to(dtype)
        return tensor if divisor == 1 else (tensor.double() / divisor).round().to(dtype)

    return {name: restored(tensor, layout[name].dtype or torch.float32) for name, tensor in total.items()}


def add_masks(fixed: list[Tensor], site: str, key: X25519PrivateKey, keys: Mapping[str, bytes], context: bytes) -> None:
    """In place. Of each pair of sites, the first by name adds the pair's stream and the other subtracts it."""
    zeros, stream = memoryview(bytes(8 * CHUNK)), np.empty(CHUNK, "<u8")
    for other in keys.keys() - {site}:
        secret = key.exchange(X25519PublicKey.from_public_bytes(keys[other]))
        pair_key = HKDF(SHA256(), length=32, salt=None, info=context).derive(secret)
        cipher = Cipher(algorithms.ChaCha20(pair_key, bytes(16)), mode=None).encryptor()
        apply = np.add if site < other else np.subtract
        for words in (tensor.numpy().reshape(-1).view(np.uint64) for tensor in fixed):
            for part in (words[start : start + CHUNK] for start in range(0, len(words), CHUNK)):
                cipher.update_into(zeros[: part.nbytes], stream.data.cast("B"))
                apply(part, stream[: len(part)], out=part)
