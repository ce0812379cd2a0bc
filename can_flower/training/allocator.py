"""The C library's allocator, from which torch takes the memory of every tensor on the CPU."""

import ctypes
import platform

TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3
"""The numbers of these options in glibc's malloc.h."""
KEPT_BYTES = 2**28

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def keep_freed_memory() -> None:
    """Otherwise a step's maps and packed weights go back to the system, which must clear each page for the next."""
    if _glibc:
        _glibc.mallopt(TRIM_THRESHOLD, KEPT_BYTES)
        _glibc.mallopt(MMAP_THRESHOLD, KEPT_BYTES)


def give_back_freed_memory() -> None:
    if _glibc:
        _glibc.malloc_trim(0)
