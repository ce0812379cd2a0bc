"""The machine's memory and disk, and checks that images fit before any is read."""

import shutil
from contextlib import suppress
from pathlib import Path

import psutil

from can_flower.errors import InputError


def check_memory(source: object, count: int, size: int, stored: int) -> None:
    """Raise ``InputError`` unless so many images fit in memory, beside the ``stored`` bytes that they come from."""
    needed = stored + 3 * count * size**2
    free = min(psutil.virtual_memory().available, memory_limit())
    if needed > free:
        advice = (
            "Save them as files in folders, which need not fit in memory, or start anew at a lower data.image_size."
        )
        raise InputError(
            f"{source}: {_need(count, size, needed)} of memory, and {format_bytes(free)} is free. {advice}"
        )


def check_disk(folder: Path, count: int, size: int) -> None:
    """Raise ``InputError`` unless so many decoded images fit on the folder's disk."""
    needed = 3 * count * size**2
    free = shutil.disk_usage(folder).free
    if needed > free:
        advice = f"Make room for {format_bytes(needed - free)} more, or start a new run with a lower data.image_size."
        raise InputError(f"{_need(count, size, needed)} in {folder}, and {format_bytes(free)} is free. {advice}")


def memory_limit(root: Path = Path("/")) -> int:
    """Return the bytes of memory and swap that this process may use, within the limits of its control groups."""
    memory, swap = psutil.virtual_memory().total, psutil.swap_memory().total
    together = memory + swap
    with suppress(FileNotFoundError):  # Only Linux has control groups.
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, place = line.split(":", 2)
            if controllers in ("", "memory"):
                for group in (Path(place), *Path(place).parents):
                    folder = root / "sys/fs/cgroup" / controllers / group.relative_to("/")
                    memory = min([memory, *_limits(folder, "memory.max", "memory.limit_in_bytes")])
                    swap = min([swap, *_limits(folder, "memory.swap.max")])
                    together = min([together, *_limits(folder, "memory.memsw.limit_in_bytes")])
    return min(memory + swap, together)


def _limits(folder: Path, *names: str) -> list[int]:
    texts = [(folder / name).read_text().strip() for name in names if (folder / name).exists()]
    return [int(text) for text in texts if text != "max"]


def _need(count: int, size: int, needed: int) -> str:
    return f"{count:,} images at data.image_size={size} need {format_bytes(needed)}"


def format_bytes(count: int) -> str:
    """Spell a number of bytes in the largest unit, up to GB, of which it has at least one."""
    if count >= 1e9:
        return f"{count / 1e9:,.1f} GB"
    if count >= 1e6:
        return f"{count / 1e6:.0f} MB"
    return f"{count / 1e3:.0f} kB" if count >= 1e3 else f"{count} bytes"
