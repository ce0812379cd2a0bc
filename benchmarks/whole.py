"""Whole tasks and runs, each in processes of its own, through the real commands."""

import json
import os
import shlex
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import yaml
from PIL import Image

from benchmarks import noop_app
from benchmarks.federation import ROOT, Federation, StockFederation, marked, wait_for
from benchmarks.parts import Figures
from benchmarks.workload import CLASSES, Workload, noise
from can_flower.training.compute import available_cores
from server_app.cli.scripting import RUNTIMES

ALL_CORES = f"training.threads={available_cores()}"
"""In-process, this gives one process, in which the sites take turns."""
SAMPLING_SECONDS = 5
"""Reading the memory of Ray's processes takes CPU from them, so it is done seldom."""


@dataclass(frozen=True)
class Measured:
    seconds: float
    megabytes: float
    gpu_megabytes: float
    busy: dict[str, float]
    """Seconds of CPU, by the processes' name."""


def descendants(process: subprocess.Popen[bytes]) -> list[psutil.Process]:
    """Ray's workers write their title over their environment, and so lose the mark."""
    try:
        return psutil.Process(process.pid).children(recursive=True)
    except psutil.Error:
        return []


def watch(process: subprocess.Popen[bytes], mark: str) -> Measured:
    """Wait, and sample the memory of all marked processes. Pages that they share count once."""
    started, peak, gpu_peak, watching = time.monotonic(), 0, 0.0, time.process_time()
    spent: dict[int, tuple[str, float]] = {}
    while True:
        total = 0
        for each in {*marked(mark), *descendants(process)}:
            with suppress(psutil.Error):
                total += each.memory_full_info().pss
                spent[each.pid] = ("main" if each.pid == process.pid else each.name(), sum(each.cpu_times()[:2]))
        peak = max(peak, total)
        if shutil.which("nvidia-smi"):
            query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
            gpu_peak = max(gpu_peak, sum(map(float, subprocess.check_output(query).split())))
        with suppress(subprocess.TimeoutExpired):
            if process.wait(SAMPLING_SECONDS):
                raise RuntimeError(f"{process.args!r} failed.")
            busy = {"this watcher": time.process_time() - watching}
            for name, seconds in spent.values():
                busy[name] = busy.get(name, 0) + seconds
            return Measured(time.monotonic() - started, peak / 2**20, gpu_peak, busy)


def python(mark: Path, *arguments: object) -> Measured:
    command = [sys.executable, *map(str, arguments)]
    return watch(subprocess.Popen(command, cwd=ROOT, env=os.environ | {"CAN_FLOWER_TEST": f"{mark}/"}), f"{mark}/")


def run(config: object, out: Path, runtime: str, *overrides: str) -> tuple[Measured, dict[str, Any]]:
    measured = python(out, "-m", "server_app", "run", config, *overrides, "--out", out, "--runtime", runtime)
    return measured, json.loads((out / "results.json").read_text())


def write_config(workload: Workload, folder: Path, *, folders: bool = False) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    values = workload.settings.model_dump(mode="json")
    path = None if folders else str(workload.write_npz(folder / "noise.npz"))
    values["data"] |= {"source": "folders" if folders else "npz", "path": path, "holdout": 0}
    (folder / "settings.yaml").write_text(yaml.safe_dump(values))
    return folder / "settings.yaml"


def round_seconds(out: Path, task: int) -> list[float]:
    lines = map(json.loads, (out / "rounds.jsonl").read_text().splitlines())
    return [line["seconds"] for line in lines if line["task"] == task]


def last_task_seconds(out: Path) -> float:
    """From the first task's published model to the second's."""
    first, second = (out.joinpath("tasks", task, "model.safetensors").stat().st_mtime for task in "12")
    return second - first


@contextmanager
def deployment(workload: Workload, folder: Path) -> Iterator[Federation]:
    sites = [f"site-{index}" for index in range(workload.settings.federation.sites)]
    with Federation(folder) as federation:
        federation.set_up(sites)
        for index, site in enumerate(sites):
            for first in (0, CLASSES):
                pixels, labels = noise(workload.images, workload.settings.data.image_size, first)
                for number, (image, label) in enumerate(zip(np.roll(pixels, index, axis=1), labels, strict=True)):
                    (folder / site / f"images/train/{label}").mkdir(parents=True, exist_ok=True)
                    Image.fromarray(image).save(folder / site / f"images/train/{label}/{number}.png")
            federation.start_site(site, workload.settings.training.device)
        yield federation


def task(workload: Workload, folder: Path, *, deployed: bool) -> Figures:
    """A second task, from profiling to synthesis, in processes that are already warm."""
    settings, config = workload.settings, write_config(workload, folder)
    arguments = (settings.model.name, settings.training.device, settings.training.rounds, folder / "usual")
    measured = {"usual": python(folder, "-m", "benchmarks.usual_task", *arguments)}
    seconds = {"usual": float((folder / "usual").read_text())}
    for runtime in RUNTIMES:
        measured[runtime], results = run(config, folder / runtime, runtime)
        seconds[runtime] = last_task_seconds(folder / runtime)
    if deployed:
        with deployment(workload, folder / "hosts") as federation:
            config = write_config(workload, folder, folders=True)
            process = federation.start("server", "run", "training.threads=1", config=config)
            measured["deployed"], seconds["deployed"] = (
                watch(process, f"{federation.root}/"),
                last_task_seconds(federation.out),
            )
    figures = {f"{name}, s": spent for name, spent in seconds.items()}
    figures |= {f"{name}, peak MB": each.megabytes for name, each in measured.items()}
    figures |= {
        f"{name} / usual, speed": seconds["usual"] / spent for name, spent in seconds.items() if name != "usual"
    }
    return figures | {
        "MB per round": sum(results["bytes_by_phase"]["rounds"].values()) / 2 / settings.training.rounds / 1e6
    }


def stock_round(size: int, folder: Path, rounds: int) -> float:
    """Seconds for Flower's own SuperLink and two SuperNodes to echo that many bytes."""
    (folder / "noop").mkdir(parents=True)
    shutil.copy(noop_app.__file__, folder / "noop")
    (folder / "noop/pyproject.toml").write_text(noop_app.PROJECT)
    config = f"size={size} rounds={rounds} out='{folder}/noop.json'"
    command = ["scripts/offline", "flwr", "run", f"{folder}/noop", "--stream", "--run-config", config]
    with StockFederation(folder / "hosts") as federation:
        federation.set_up(sites := ["north", "south"])
        for site in sites:
            federation.start_site(site)
        wait_for(lambda: all("SuperNode ID" in federation.log(site, "supernode") for site in sites), "the SuperNodes")
        federation.shell("server", "flwr", shlex.join(command), ROOT).wait()
    return statistics.mean(json.loads((folder / "noop.json").read_text())[1:])


def deployed_round(workload: Workload, folder: Path, rounds: int = 8) -> Figures:
    """Two sites under `serve` and `join` that train on ten images, which is next to no work.

    It is set against stock Flower echoing as many bytes. The first round of each is left out.
    """
    settings = workload.settings
    small = replace(
        workload,
        images=CLASSES,
        settings=settings.model_copy(update={"federation": settings.federation.model_copy(update={"sites": 2})}),
    )
    overrides = f"method.name=finetune training.rounds={rounds} training.epochs=1 training.threads=1 tasks.count=1"
    with deployment(small, folder / "hosts") as federation:
        federation.call("server", "run", *overrides.split(), config=write_config(small, folder, folders=True))
    size = (federation.out / "model.safetensors").stat().st_size
    ours, stock = statistics.mean(round_seconds(federation.out, 1)[1:]), stock_round(size, folder / "stock", rounds)
    run(write_config(small, folder), folder / "alone", "in-process", *overrides.split())
    return {
        "payload, MB": size / 1e6,
        "stock no-op, s": stock,
        "product, s": ours,
        "product without Flower, s": statistics.mean(round_seconds(folder / "alone", 1)[1:]),
        "product / stock no-op, time": ours / stock,
    }


def sites_scaling(workload: Workload, folder: Path) -> Figures:
    """The rounds of a task with replay, with the same images at 5 sites and at 50."""
    config = write_config(workload, folder)
    figures: Figures = {}
    brief = ["method.synthesis.steps=1", "method.profile_steps=1", "training.rounds=5", "method.experts=false"]
    for runtime in ("in-process", "ray"):
        for sites in (5, 50):
            run(
                config,
                folder / f"{runtime}-{sites}",
                runtime,
                *brief,
                "training.threads=1",
                f"federation.sites={sites}",
            )
            figures[f"{runtime}, {sites} sites, s per round"] = statistics.mean(
                round_seconds(folder / f"{runtime}-{sites}", 2)
            )
        few, many = list(figures.values())[-2:]
        figures[f"{runtime}, 50 / 5, time"] = many / few
    return figures


def images_scaling(workload: Workload, folder: Path) -> Figures:
    """One round on ten times the images, in-process."""
    peaks, seconds, images = [], [], (2000, 20_000)
    for count in images:
        config = write_config(replace(workload, images=count), folder / str(count))
        overrides = ["method.name=joint", "training.rounds=1", "training.epochs=1", ALL_CORES]
        measured, results = run(config, folder / str(count) / "run", "in-process", *overrides)
        peaks.append(measured.megabytes)
        seconds.append(results["seconds"]["rounds"])
    added = (
        2
        * workload.settings.federation.sites
        * (images[1] - images[0])
        * 3
        * workload.settings.data.image_size**2
        / 2**20
    )
    return {
        "10× / 1×, time": seconds[1] / seconds[0],
        "added images, MB": added,
        "added memory, MB": peaks[1] - peaks[0],
    }


def preset_runs(preset: str, data: Path, device: str, folder: Path) -> Figures:
    """A preset on real CIFAR-100, whole, with start-up."""
    figures: Figures = {}
    overrides = [f"data.path={data}", "data.calibration=0", f"training.device={device}"]
    for name in RUNTIMES:
        measured, results = run(preset, folder / name, name, *overrides)
        figures |= {f"{name}, s": measured.seconds, f"{name}, peak MB": measured.megabytes}
        figures |= {f"{name}, peak GPU MB": measured.gpu_megabytes, f"{name}, accuracy": results["final_accuracy"]}
        figures |= {f"{name}, {phase}, s": spent for phase, spent in results["seconds"].items()}
        figures |= {f"{name}, CPU of {kind}, s": spent for kind, spent in measured.busy.items()}
    return figures | {"ray / in-process, time": figures["ray, s"] / figures["in-process, s"]}
