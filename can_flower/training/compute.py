"""The device, precision, memory layout and thread count that a process works with."""

import ctypes
import os
import platform
import re
import shutil
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self, TypeVar

import torch
from torch import nn

from can_flower.config import TrainingSettings
from can_flower.errors import OUT_OF_MEMORY, InputError
from can_flower.training.transfers import move_all

Module = TypeVar("Module", bound=nn.Module)

SHORTEST_BATCH = 16


TRIM_THRESHOLD, MMAP_THRESHOLD = -1, -3
"""The numbers of these options in glibc's malloc.h."""
KEPT_BYTES = 2**28

_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


@dataclass(frozen=True)
class Compute:
    """How one process computes: its device, threads and precision."""

    device: torch.device
    threads: int
    bfloat16: bool
    training: TrainingSettings
    reason: str = "as set"
    """Why it has this device."""

    @classmethod
    def choose(cls, training: TrainingSettings, sites: int = 1) -> Self:
        """Choose from the settings and the hardware, for one of so many sites that share the machine."""
        device, reason = choose_device(training.device)
        bfloat16 = has_bfloat16(device) if training.precision == "auto" else training.precision == "bfloat16"
        return cls(device, thread_count(training, sites), bfloat16, training, reason)

    def activate(self) -> Self:
        """Apply the choices that hold for the whole process, and make the GPU this thread's current one."""
        torch.set_num_threads(self.threads)
        keep_freed_memory()
        torch.set_float32_matmul_precision("highest")  # A second moment of rounded products changes the head's answers.
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            torch.backends.cudnn.allow_tf32 = self.training.tf32
            torch.backends.cudnn.benchmark = self.training.autotune
        return self

    def empty_cache(self) -> None:
        """Let other processes have the memory that this one holds and does not use."""
        give_back_freed_memory()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    @property
    def layout(self) -> torch.memory_format:
        return torch.channels_last if self.training.channels_last else torch.contiguous_format

    @property
    def graphs(self) -> bool:
        return self.training.graphs and self.device.type == "cuda"

    def place(self, module: Module) -> Module:
        """Move a module to the device, in the chosen memory layout."""
        own = [each for each in (*module.parameters(), *module.buffers()) if each.device.type != self.device.type]
        for index, moved in move_all(dict(enumerate(own)), self.device).items():
            own[index].data = moved.clone()  # A view would be misaligned, and would keep the whole buffer alive.
        return module.to(self.device, memory_format=self.layout)  # type: ignore[call-overload]

    def batch_length(self, count: int, most: int) -> int:
        """Return the length to which a short batch is padded, since cuDNN tunes anew for each length."""
        if self.device.type != "cuda" or not self.training.autotune:
            return count
        return min(most, max(SHORTEST_BATCH, 1 << (count - 1).bit_length()))

    def autocast(self) -> torch.autocast:
        """Return the context in which a forward pass runs at the chosen precision."""
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16)

    def __str__(self) -> str:
        precision = "bfloat16" if self.bfloat16 else "float32"
        if self.device.type == "cuda":
            return f"{self.device} ({torch.cuda.get_device_name(self.device)}, {precision}; {self.reason})"
        return f"cpu ({self.threads} thread{'s' * (self.threads > 1)}, {precision}; {self.reason})"


def choose_device(name: str) -> tuple[torch.device, str]:
    """Return the device that a setting names, and the reason for the choice. A GPU has its index."""
    if name == "auto":
        fault = gpu_fault(torch.device("cuda")) if has_gpu() else "no GPU was found"
        if fault:
            return torch.device("cpu"), fault
        return torch.device("cuda", torch.cuda.current_device()), "a GPU was found"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"The device {name!r} is not auto, cpu, cuda or cuda:N.") from None
    if device.type != "cuda":
        return device, "as set"
    count = torch.cuda.device_count()
    visible = (device.index or 0) < count
    if has_gpu() and (visible or not count) and (fault := gpu_fault(device)):
        raise InputError(f"The device is {name!r}, but {fault}.")
    if not visible:
        raise InputError(f"The device is {name!r}, but {count} GPUs are visible.")
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index), "as set"


def has_gpu() -> bool:
    """Return whether the machine has a GPU, even one that this torch cannot use."""
    return torch.cuda.is_available() or bool(shutil.which("nvidia-smi")) or Path("/dev/nvidiactl").exists()


def gpu_fault(device: torch.device) -> str:
    """Return why torch cannot launch a kernel on this GPU, or an empty string if it can."""
    try:
        torch.ones(1, device=device)
    except (AssertionError, RuntimeError) as error:
        if OUT_OF_MEMORY.search(str(error)):
            raise
        cause = re.split(r"\n|\. ", str(error).strip())[0]
        return f"torch {torch.__version__} cannot use the GPU: {cause}"
    return ""


@cache
def has_bfloat16(device: torch.device) -> bool:
    """Return whether the hardware computes in bfloat16. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return sys.platform == "linux" and "avx512_bf16" in Path("/proc/cpuinfo").read_text()


def available_cores() -> int:
    """Return how many cores this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_count(training: TrainingSettings, sites: int = 1) -> int:
    """Return the number of threads for each of so many sites on this machine.

    The count decides the order of sums, so it must not depend on the runtime.
    """
    return training.threads or max(1, available_cores() // sites)


def parallel_sites(training: TrainingSettings, sites: int) -> int:
    """Return how many simulated sites the cores can run at once."""
    return max(1, min(sites, available_cores() // thread_count(training, sites)))


def keep_freed_memory() -> None:
    """Make glibc keep freed memory. Otherwise the system must clear its pages again for every step."""
    if _glibc:
        _glibc.mallopt(TRIM_THRESHOLD, KEPT_BYTES)
        _glibc.mallopt(MMAP_THRESHOLD, KEPT_BYTES)


def give_back_freed_memory() -> None:
    """Return the memory that glibc has kept to the system."""
    if _glibc:
        _glibc.malloc_trim(0)
