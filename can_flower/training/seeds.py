"""Randomness as a function of its purpose, so that no generator state is ever stored."""

import hashlib
import json

import torch


def derive_seed(*parts: int | str) -> int:
    """Turn (seed, task, round, site, purpose), or any part of it, into a 63-bit seed."""
    return int.from_bytes(hashlib.sha256(json.dumps(parts).encode()).digest()[:8]) >> 1


def generator(device: torch.device, *parts: int | str) -> torch.Generator:
    """Return a random generator on the device, seeded from these parts."""
    return torch.Generator(device).manual_seed(derive_seed(*parts))
