"""A run of ``cifar100-patches`` against the bare matrix products that it needs, in one process on one thread.

python -m benchmarks.patches CIFAR100.npz --out runs/patches [key=value ...]

The products are timed on random numbers after each task, and scaled to that task's images. Those that fit the filters
are not counted. Times are the process's CPU time, so that other work on the machine matters less.
"""

import argparse
import resource
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch

from can_flower.config import Settings
from can_flower.models.patches import IMAGES_IN_CACHE, Patches
from can_flower.training.compute import Compute
from server_app.runs.directory import RunDirectory
from server_app.runtimes import in_process
from server_app.settings.reading import load_settings
from server_app.training import actions


def seconds(work: Callable[[], object], repeats: int) -> float:
    work()
    started = time.process_time()
    for _ in range(repeats):
        work()
    return (time.process_time() - started) / repeats


def product(rows: int, inner: int, columns: int, dtype: torch.dtype, repeats: int = 12) -> float:
    left, right = torch.randn(rows, inner, dtype=dtype), torch.randn(columns, inner, dtype=dtype)
    out = left @ right.T
    return seconds(lambda: torch.mm(left, right.T, out=out), repeats)


def pooling(windows: torch.Tensor, batch: int, columns: int, dtype: torch.dtype) -> float:
    windows, maps = windows.to(dtype), torch.randn(batch, windows.shape[1], columns, dtype=dtype)
    return seconds(lambda: windows @ maps, 12)


def bare_task(settings: Settings, training_images: float, test_images: float) -> dict[str, float]:
    network = Patches(settings.model.name, settings.data.image_size)
    dtype = torch.bfloat16 if Compute.choose(settings.training).bfloat16 else torch.float32
    batches = (training_images + test_images) * (1 + settings.method["mirror"]) / IMAGES_IN_CACHE
    filtering = pooled = 0.0
    for layer in network.layers:
        side, (filters, length), grid = layer.side, layer.filters.shape, layer.recipe.grid
        filtering += product(IMAGES_IN_CACHE * side**2, length + length % 2, filters, dtype)
        pooled += pooling(layer.to_cells, IMAGES_IN_CACHE, filters, dtype)
        if grid:
            filtering += product(IMAGES_IN_CACHE * grid**2, filters, network.layers[1].recipe.channels, dtype)
            pooled += pooling(layer.to_grid, IMAGES_IN_CACHE, side * filters, dtype)
            pooled += pooling(layer.to_grid, IMAGES_IN_CACHE * grid, filters, dtype)
    multiplication = product(2048, 1024, 2048, torch.float32, 3) / (2048 * 1024 * 2048)
    return {
        "filters": batches * filtering,
        "pooling": batches * pooled,
        "second moments": multiplication * training_images * network.width**2 / 2,
        "Cholesky factors": multiplication * network.width**3 / 6,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--out", type=Path, default=Path("runs/patches"))
    arguments = parser.parse_intermixed_args()
    overrides = [f"data.path={arguments.data}", "training.threads=1", "training.device=cpu", *arguments.overrides]
    settings = load_settings("cifar100-patches", overrides, Path.cwd())
    with np.load(arguments.data) as archive:
        per_class = [len(archive[key]) / len(archive["class_names"]) for key in ("y_train", "y_test")]
    bare, aside, publish = Counter[str](), [], RunDirectory.publish

    def publish_and_measure(run: RunDirectory, task: int, model: Any) -> None:
        publish(run, task, model)
        began = time.process_time()
        bare.update(bare_task(settings, *(len(run.manifest.tasks[task]) * each for each in per_class)))
        aside.append(time.process_time() - began)

    started = time.process_time()
    with patch.object(RunDirectory, "publish", publish_and_measure):
        actions.run(settings, arguments.out.resolve(), in_process.open_grid)
    whole = time.process_time() - started - sum(aside)
    for name, spent in bare.items():
        print(f"Bare {name}: {spent:.0f} s")
    print(f"The run: {whole:.0f} s, which is {whole / bare.total():.2f} times the {bare.total():.0f} s of those")
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
