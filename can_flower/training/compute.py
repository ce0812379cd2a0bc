"""The device, precision, memory layout and thread count that a process works with."""

import os
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Self, TypeVar

import torch
from torch import nn

from can_flower.config import TrainingSettings
from can_flower.training import allocator
from can_flower.training.devices import choose_device
from can_flower.training.transfers import move_all

Module = TypeVar("Module", bound=nn.Module)

SHORTEST_BATCH = 16


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_count(training: TrainingSettings, sharers: int = 1) -> int:
    """Threads for one of ``sharers`` sites on a machine.

    The count decides the order of sums, so it must not depend on the runtime.
    """
    return training.threads or max(1, available_cores() // sharers)


def players(training: TrainingSettings, sites: int) -> int:
    """How many simulated sites the cores can play at once."""
    return max(1, min(sites, available_cores() // thread_count(training, sites)))


@cache
def has_bfloat16(device: torch.device) -> bool:
    """Whether the hardware computes in bfloat16. Emulation is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return sys.platform == "linux" and "avx512_bf16" in Path("/proc/cpuinfo").read_text()


@dataclass(frozen=True)
class Compute:
    device: torch.device
    threads: int
    bfloat16: bool
    training: TrainingSettings
    reason: str = "as set"
    """Why it has this device."""

    @classmethod
    def choose(cls, training: TrainingSettings, sharers: int = 1) -> Self:
        device, reason = choose_device(training.device)
        bfloat16 = has_bfloat16(device) if training.precision == "auto" else training.precision == "bfloat16"
        return cls(device, thread_count(training, sharers), bfloat16, training, reason)

    def activate(self) -> Self:
        """Apply the choices that hold for the whole process, and make the GPU this thread's current one."""
        torch.set_num_threads(self.threads)
        allocator.keep_freed_memory()
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = self.training.tf32
            torch.backends.cudnn.benchmark = self.training.autotune
        return self

    def empty_cache(self) -> None:
        """Let other processes have the memory that this one holds and does not use."""
        allocator.give_back_freed_memory()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()

    @property
    def layout(self) -> torch.memory_format:
        return torch.channels_last if self.training.channels_last else torch.contiguous_format

    @property
    def graphs(self) -> bool:
        return self.training.graphs and self.device.type == "cuda"

    def place(self, module: Module) -> Module:
        own = [each for each in (*module.parameters(), *module.buffers()) if each.device.type != self.device.type]
        for index, moved in move_all(dict(enumerate(own)), self.device).items():
            own[index].data = moved.clone()  # A view would be misaligned, and would keep the whole buffer alive.
        return module.to(self.device, memory_format=self.layout)  # type: ignore[call-overload]

    def batch_length(self, count: int, most: int) -> int:
        """How many rows a short batch is filled up to. cuDNN tunes its convolutions anew for each length."""
        if self.device.type != "cuda" or not self.training.autotune:
            return count
        return min(most, max(SHORTEST_BATCH, 1 << (count - 1).bit_length()))

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16)

    def __str__(self) -> str:
        precision = "bfloat16" if self.bfloat16 else "float32"
        if self.device.type == "cuda":
            return f"{self.device} ({torch.cuda.get_device_name(self.device)}, {precision}; {self.reason})"
        return f"cpu ({self.threads} thread{'s' * (self.threads > 1)}, {precision}; {self.reason})"
