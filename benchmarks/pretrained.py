"""A whole run of the preset ``dinov2``, against an earlier commit's, its bare forward passes, and a user's own script.

python -m benchmarks.pretrained GROCERY [--against COMMIT] [--only product bare earlier script] [key=value ...]

Each takes every core, and is timed from the start of its process to the end. See docs/results.md.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import torch

from benchmarks.compare.commits import ROOT, Commit
from can_flower.data.images import SMALLEST_INFERENCE
from can_flower.models.classifier import Classifier, freeze, with_published
from can_flower.models.descriptor import DescriptorOptions
from can_flower.training.compute import Compute, available_cores
from server_app.settings.reading import load_settings

FEDERATION = ("federation.sites=5", "tasks.count=4")
TIMED_BATCHES = 30


def whole_run(tree: Path, data: Path, out: Path, overrides: list[str]) -> tuple[float, str]:
    """Time the README's command with the code in ``tree``."""
    shutil.rmtree(out, ignore_errors=True)
    command = ["-m", "server_app", "run", "dinov2", f"data.path={data}", *FEDERATION, *overrides, "--out", str(out)]
    seconds, _ = _timed(command, tree)
    results = json.loads((out / "results.json").read_bytes())
    error, upload = results["evaluation"]["calibration_error"], results["bytes"]["up"] / 1e6 / 20
    return seconds, f"{results['final_accuracy']:.1f}%, calibration error {error:.1f}, {upload:.1f} MB a site and task"


def bare_passes(data: Path) -> tuple[float, str]:
    """Time the network alone on a sample, in a process for each core, and scale that to one pass for each picture."""
    cores, pictures = available_cores(), len(list(data.glob("*/*/*")))
    with ProcessPoolExecutor(cores, get_context("spawn")) as pool:
        each = list(pool.map(_seconds_for_a_picture, range(cores)))
    return pictures / sum(1 / seconds for seconds in each), f"{pictures:,} pictures"


def usual_script(data: Path) -> tuple[float, str]:
    """Time what a user would write instead."""
    return _timed([str(Path(__file__).with_name("usual_probe.py")), str(data)], data)


def _timed(arguments: list[str], folder: Path) -> tuple[float, str]:
    started, environment = time.perf_counter(), os.environ | {"PYTHONPATH": str(folder)}
    output = subprocess.check_output([sys.executable, *arguments], cwd=folder, env=environment, text=True)
    return time.perf_counter() - started, output.strip()


@torch.no_grad()
def _seconds_for_a_picture(core: int) -> float:
    settings = with_published(load_settings("dinov2", ["training.threads=1"]))
    model = Classifier(settings, DescriptorOptions.pick(settings.method)).with_backbone_of(Classifier.initial(settings))
    network = freeze(model, Compute.choose(settings.training).activate()).backbone
    images = torch.randn(SMALLEST_INFERENCE, 3, settings.data.image_size, settings.data.image_size)
    network(images)
    started = time.perf_counter()
    for _ in range(TIMED_BATCHES):
        network(images)
    return (time.perf_counter() - started) / (TIMED_BATCHES * len(images))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    names = ("product", "bare", "earlier", "script")
    parser.add_argument("grocery", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--against", default="c547eac", metavar="COMMIT")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--out", type=Path, default=Path("runs/pretrained"))
    arguments = parser.parse_intermixed_args()
    data, out = arguments.grocery.resolve(), arguments.out.resolve()
    run = partial(whole_run, data=data, out=out / "run", overrides=arguments.overrides)
    contenders: dict[str, Callable[[], tuple[float, str]]] = {
        "product": partial(run, ROOT),
        "bare": partial(bare_passes, data),
        "earlier": lambda: run(Commit(arguments.against, out).tree),
        "script": partial(usual_script, data),
    }
    seconds = {}
    for name in arguments.only:
        seconds[name], outcome = contenders[name]()
        ratio = f", so the product takes {seconds['product'] / seconds[name]:.2f}×" if "product" in seconds else ""
        print(f"{name}: {seconds[name]:.0f} s{ratio}. {outcome}", flush=True)


if __name__ == "__main__":
    main()
