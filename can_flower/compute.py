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
from can_flower.errors import InputError

Module = TypeVar("Module", bound=nn.Module)


def available_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_count(training: TrainingSettings, sharers: int = 1) -> int:
    """Threads for one of ``sharers`` sites on a machine.

    The count decides the order of sums, so it must not depend on the runtime.
    """
    return training.threads or max(1, available_cores() // sharers)


def choose_device(name: str) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        device = torch.device(name)
    except RuntimeError:
        raise InputError(f"The device {name!r} is not auto, cpu, cuda or cuda:N.") from None
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(f"The device is {name!r}, but {torch.cuda.device_count()} GPUs are visible.")
    return device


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

    @classmethod
    def choose(cls, training: TrainingSettings, sharers: int = 1) -> Self:
        device = choose_device(training.device)
        bfloat16 = has_bfloat16(device) if training.precision == "auto" else training.precision == "bfloat16"
        return cls(device, thread_count(training, sharers), bfloat16, training)

    def activate(self) -> Self:
        """Apply the choices that torch keeps for the whole process."""
        torch.set_num_threads(self.threads)
        if self.device.type == "cuda":
            torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = self.training.tf32
            torch.backends.cudnn.benchmark = self.training.autotune
        return self

    @property
    def layout(self) -> torch.memory_format:
        return torch.channels_last if self.training.channels_last else torch.contiguous_format

    def place(self, module: Module) -> Module:
        return module.to(self.device, memory_format=self.layout)  # type: ignore[call-overload]

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16)

    def __str__(self) -> str:
        precision = "bfloat16" if self.bfloat16 else "float32"
        if self.device.type == "cuda":
            return f"{self.device} ({torch.cuda.get_device_name(self.device)}, {precision})"
        return f"cpu ({self.threads} thread{'s' * (self.threads > 1)}, {precision})"
