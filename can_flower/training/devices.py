"""Which device a process takes and why, and how its running out of memory reads."""

import re
import shutil
from pathlib import Path

import torch

from can_flower.errors import InputError

OUT_OF_MEMORY = re.compile("out of memory|MemoryError|ALLOC_FAILED|allocate memory|lack of memory")
"""In the words of CUDA, torch, Python, Ray, cuBLAS and cuDNN, and our own. A site's error arrives as text."""


def has_gpu() -> bool:
    """Whether the machine has one, even if this torch cannot use it."""
    return torch.cuda.is_available() or bool(shutil.which("nvidia-smi")) or Path("/dev/nvidiactl").exists()


def gpu_fault(device: torch.device) -> str:
    """Why this torch cannot launch a kernel there, if it cannot: its build, the driver, or a hidden GPU."""
    try:
        torch.ones(1, device=device)
    except (AssertionError, RuntimeError) as error:
        if OUT_OF_MEMORY.search(str(error)):
            raise
        cause = re.split(r"\n|\. ", str(error).strip())[0]
        return f"torch {torch.__version__} cannot use the GPU: {cause}"
    return ""


def choose_device(name: str) -> tuple[torch.device, str]:
    """The device, and the reason for it. A GPU has its number."""
    if name == "auto":
        if fault := gpu_fault(torch.device("cuda")) if has_gpu() else "no GPU was found":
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
