"""Refusing images that cannot fit, before any is read."""

import shutil
from pathlib import Path

import psutil

from can_flower.errors import InputError


def check_memory(source: object, count: int, size: int, stored: int) -> None:
    """``stored`` is what the arrays take as they are saved."""
    needed, free = stored + 3 * count * size**2, psutil.virtual_memory().available
    if needed > free:
        advice = "Lower data.image_size, or save them as files in folders, which need not fit in memory."
        raise InputError(f"{source}: {_need(count, size, needed)} of memory, and {_amount(free)} is free. {advice}")


def check_disk(folder: Path, count: int, size: int) -> None:
    needed, free = 3 * count * size**2, shutil.disk_usage(folder).free
    if needed > free:
        advice = "Lower data.image_size, or use a larger disk."
        raise InputError(f"{_need(count, size, needed)} in {folder}, and {_amount(free)} is free. {advice}")


def _need(count: int, size: int, needed: int) -> str:
    return f"{count:,} images at data.image_size={size} need {_amount(needed)}"


def _amount(count: int) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"
