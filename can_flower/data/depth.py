"""Levels of more than 8 bits, in pictures and in arrays."""

from collections.abc import Sequence

import numpy as np

DARK_BITS = 14


class BeyondBitsError(ValueError):
    """``data.bits`` is too low for these values."""


def white_of(levels: np.ndarray, bits: int | None, usual: int) -> int:
    """The value that is white. ``usual`` is that of whole numbers if ``bits`` is not given."""
    low, high = levels.min(), levels.max()
    if levels.dtype.kind in "fb" and low >= 0 and high < 255.5 / 255:
        return 1
    white = 2**bits - 1 if bits else usual if levels.dtype.kind != "f" else 255
    if low >= 0 and high < white + 0.5:
        return white
    values = f"its values run from {low:g} to {high:g}"
    if not (low >= 0 and high <= 2**16 - 1):
        raise ValueError(f"{values}, not within 0..65535. Rescale them")
    needed = f"Set data.bits={bits_for(high)} or more"
    if bits:
        raise BeyondBitsError(f"{values}, beyond data.bits={bits}. {needed}")
    raise ValueError(f"{values}, not within 0..255 or 0..1. {needed}")


def to_bytes(levels: np.ndarray, white: int) -> np.ndarray:
    return (levels * (255 / white)).round().astype(np.uint8)


def bits_for(peak: float) -> int:
    """Sensors have an even number."""
    return max(8, (round(peak).bit_length() + 1) // 2 * 2)


def unused_bits(peaks: Sequence[int | None]) -> list[str]:
    """A warning if nine in ten 16-bit pictures are dark, given the brightest value of each that has 16 bits."""
    deep = [peak for peak in peaks if peak is not None]
    dark = [peak for peak in deep if peak < 2**DARK_BITS]
    if not dark or len(dark) < 0.9 * len(deep):
        return []
    bits = bits_for(max(dark))
    found = f"{len(dark):,} of {len(deep):,} 16-bit pictures use only {bits} bits, so they are read as nearly black"
    return [f"{found}. Start the run with data.bits={bits}, or with data.bits=16 if they are meant to be dark."]
