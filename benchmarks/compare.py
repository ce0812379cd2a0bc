"""Whether two commits compute the same, bit for bit, on the demo with each method.

python -m benchmarks.compare OLD [NEW] [key=value ...] [--only can lwf ...] [--whole] [--resume] [--jobs N] [--out DIR]

Each commit runs through its own command line, so this file imports none of the product.
"""

import argparse
import hashlib
import importlib
import io
import json
import multiprocessing
import os
import runpy
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from safetensors.numpy import load_file

ROOT = Path(__file__).resolve().parent.parent
PROCESSES = multiprocessing.get_context("forkserver")
LIBRARIES = ["torch._dynamo", "flwr.clientapp", "flwr.serverapp.strategy", "sklearn.datasets"]
"""Imported once for all runs, since that takes longer than a short run."""

STAND_INS = {"lander": "text_encoder", "dddr": "diffusion_model"}
"""The option that names a method's pretrained model. tests/stand_ins.py has a function of the same name."""
TINY_DIFFUSION = (
    "diffusion_size=8 projection_width=8 replay_batch_size=8 inversion_rounds=2 inversion_steps=1 "
    "inversion_batch_size=2 images_per_class=6 added_per_class=2 sampling_steps=2"
)

# The third task has two old ones to profile. Buffers are small enough to overflow, and for views to be stored.
SHORT = "data.classes=6 tasks.count=3 training.rounds=3 report.html=false"
REPLAY = "buffer_size=32 replay_views=2"
SYNTHESIS = f"{REPLAY} synthesis.steps=2 synthesis.reference_steps=2 synthesis.batch_size=32"
SHORT_OPTIONS = {
    "can": f"{SYNTHESIS} synthesis.rounds=3 profile_steps=5",
    "can-plus": f"{SYNTHESIS} synthesis.rounds=3 profile_steps=5",
    "fot": "sketch_factor=0.25",
    "cfed": "public_size=64 server_epochs=1",
    "target": f"{SYNTHESIS} synthesis.rounds=3",
    "lander": f"{SYNTHESIS} synthesis.rounds=4",  # Its adversary starts late.
    "dddr": REPLAY,
    "mfcl": "synthesis.steps=4 synthesis.batch_size=32",
    "fedcil": "gan_width=32 gan_batch_size=8",
    "cache": "buffer_size=32",
    "re-fed": "buffer_size=32",
    "sr-fdil": "buffer_size=32 gan_rounds=2 gan_steps=2",
    "glfc": "buffer_size=32 rebuild_steps=2 perturbation_steps=2",
}
UNSTEADY = ("seconds", "bytes", "bytes_by_phase")
"""The keys of results.json that say nothing of what was computed."""


class RunError(Exception):
    pass


def git(*arguments: str) -> bytes:
    return subprocess.run(["git", "-C", ROOT, *arguments], check=True, stdout=subprocess.PIPE).stdout


def read(path: Path) -> Any:
    return json.loads(path.read_bytes())


def kept(path: Path, make: Callable[[Path], object]) -> Path:
    """Make a file or folder unless it is there. It takes its name only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if not path.exists():
            partial = Path(f"{path}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            make(partial)
            partial.rename(path)
    return path


def die_half_way(event: str, arguments: tuple[Any, ...]) -> None:
    """An audit hook. The last checkpoint to reach the disk is that of the middle task's middle round."""
    if event == "os.rename" and (target := Path(arguments[1])).name == "checkpoint.json":
        coming, stage = read(Path(arguments[0])), read(target.with_name("manifest.json"))["stages"][0]
        middle = (len(stage["tasks"]) // 2, stage["settings"]["training"]["rounds"] // 2)
        if (coming["task"], coming["round"] or 0) > middle:
            signal.raise_signal(signal.SIGKILL)


def enter(tree: Path, arguments: list[str], log: Path, killed: bool) -> None:
    """Become ``python -m server_app`` of this tree. No other checkout stays in reach, installed or not."""
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.path[:] = [str(tree), *(each for each in sys.path if not Path(each, "server_app").exists())]
    if not Path(str(importlib.import_module("server_app").__file__)).is_relative_to(tree):
        sys.exit(f"server_app was not imported from {tree}.")
    if killed:
        sys.addaudithook(die_half_way)
    sys.argv[1:] = arguments
    runpy.run_module("server_app", run_name="__main__")


class Commit:
    def __init__(self, name: str, out: Path) -> None:
        self.hash = git("rev-parse", "--verify", f"{name}^{{commit}}").decode().strip()
        self.home = out / self.hash
        self.tree = kept(self.home / "tree", self._extract)

    def _extract(self, path: Path) -> None:
        with tarfile.open(fileobj=io.BytesIO(git("archive", self.hash))) as archive:
            archive.extractall(path, filter="data")

    def command(self, arguments: list[str], log: Path, *, killed: bool = False) -> None:
        process = PROCESSES.Process(target=enter, args=(self.tree, arguments, log, killed))
        process.start()
        process.join()
        if process.exitcode != (-signal.SIGKILL if killed else 0):
            last = log.read_text().strip().rpartition("\n")[2]
            raise RunError(f"{self.hash[:7]} ended with {process.exitcode}: {last} ({log})")

    def methods(self) -> list[str]:
        listing = kept(self.home / "methods.txt", lambda path: self.command(["methods"], path))
        return [line.split()[0] for line in listing.read_text().splitlines()]

    def run(self, method: str, overrides: list[str], *, killed: bool = False) -> Path:
        digest = hashlib.sha256(json.dumps([version("torch"), *sorted(overrides)]).encode()).hexdigest()[:12]
        path = self.home / method / (f"{digest}-killed" if killed else digest)
        arguments = ["run", "demo", f"method.name={method}", *overrides, "--runtime", "in-process", "--out"]
        return kept(path, lambda run: self.command([*arguments, str(run)], Path(f"{path}.log"), killed=killed))

    def resume(self, other: "Commit", method: str, overrides: list[str]) -> Path:
        """Finish a copy of the other commit's killed run."""
        half = other.run(method, overrides, killed=True)
        path = self.home / method / f"{half.name}-at-{other.hash}"

        def finish(run: Path) -> None:
            shutil.copytree(half, run)
            self.command(["resume", str(run), "--runtime", "in-process"], Path(f"{path}.log"))

        return kept(path, finish)


def stand_in(name: str, out: Path) -> Path:
    return kept(
        out / "stand-ins" / name, lambda path: getattr(importlib.import_module("tests.support.stand_ins"), name)(path)
    )


def overrides_for(method: str, given: list[str], whole: bool, out: Path) -> list[str]:
    """The settings that differ from the demo's. Those that were given win."""
    options = [] if whole else SHORT_OPTIONS.get(method, "").split()
    if method == "dddr":
        options += TINY_DIFFUSION.split()
    if name := STAND_INS.get(method):
        options.append(f"{name}={stand_in(name, out)}")
    overrides = [*([] if whole else SHORT.split()), *(f"method.{each}" for each in options), *given]
    return list({each.partition("=")[0]: each for each in overrides}.values())


def tensors(run: Path) -> dict[str, np.ndarray]:
    files = {f"task {path.parent.name}": path for path in sorted(run.glob("tasks/*/model.safetensors"))}
    files["checkpoint"] = run / "objects" / f"{read(run / 'checkpoint.json')['model']}.safetensors"
    return {f"{place} {name}": each for place, path in files.items() for name, each in sorted(load_file(path).items())}


def differences(old_run: Path, new_run: Path) -> Iterator[str]:
    old, new = tensors(old_run), tensors(new_run)
    for name in old | new:
        if name not in old or name not in new:
            yield f"{name} is {'gone' if name in old else 'new'}"
        elif (old[name].dtype, old[name].shape) != (new[name].dtype, new[name].shape):
            yield f"{name} in shape or type"
        elif old[name].tobytes() != new[name].tobytes():
            yield f"{name} by {np.abs(old[name].astype(float) - new[name]).max():.2g}"
    before, after = (read(run / "results.json") for run in (old_run, new_run))
    yield from (f"results.json {key}" for key in before if key not in UNSTEADY and before[key] != after.get(key))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="+", metavar="COMMIT_OR_SETTING", help="NEW is HEAD unless it is given")
    parser.add_argument("--only", nargs="+", metavar="METHOD", help="by default, every method that OLD has")
    parser.add_argument("--whole", action="store_true", help="do not shorten the demo")
    parser.add_argument("--resume", action="store_true", help="NEW resumes OLD's run, killed half-way")
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="methods at once")
    parser.add_argument("--out", type=Path, default=Path("runs/compare"), metavar="DIR", help="keeps finished runs")
    arguments = parser.parse_intermixed_args()
    given = [word for word in arguments.words if "=" in word]
    names = [word for word in arguments.words if "=" not in word]
    if len(names) not in (1, 2):
        parser.error("name one commit or two")

    os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", FLWR_TELEMETRY_ENABLED="0", COLUMNS="400")
    PROCESSES.set_forkserver_preload(LIBRARIES)
    out = arguments.out.resolve()
    old, new = (Commit(name, out) for name in [*names, "HEAD"][:2])
    methods = arguments.only or old.methods()
    settings = {method: overrides_for(method, given, arguments.whole, out) for method in methods}

    def compare(method: str) -> tuple[str, float]:
        started, overrides = time.monotonic(), settings[method]
        try:
            before = old.run(method, overrides)
            after = new.resume(old, method, overrides) if arguments.resume else new.run(method, overrides)
            found = list(differences(before, after))
            verdict = f"{len(found)} DIFFER: {'; '.join(found[:4])}" if found else "the same"
        except (RunError, OSError) as error:
            verdict = f"FAILED: {error}"
        return verdict, time.monotonic() - started

    print(f"{old.hash[:7]} against {new.hash[:7]}", flush=True)
    same = 0
    with ThreadPoolExecutor(arguments.jobs) as pool:
        for method, (verdict, seconds) in zip(methods, pool.map(compare, methods), strict=True):
            print(f"{method:<12}{seconds:4.0f} s  {verdict}", flush=True)
            same += verdict == "the same"
    print(f"{same} of {len(methods)} are the same.")
    sys.exit(same < len(methods))


if __name__ == "__main__":
    main()
