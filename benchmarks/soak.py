"""Kill an in-process run at seeded instants, and check that every resume ends with the same weights.

python -m benchmarks.soak [--kills 50]
"""

import argparse
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from server_app.cli.main import execute

SETTINGS = [
    *("demo", "method.name=can-plus", "method.descriptor=features", "data.image_size=8", "data.classes=6"),
    *("tasks.count=3", "training.rounds=3", "training.epochs=1", "training.threads=1", "training.device=cpu"),
    *("method.profile_steps=3", "method.synthesis.steps=3", "method.synthesis.rounds=2", "report.html=false"),
]
PRELOADED = [
    "server_app.training.actions",
    "server_app.runtimes.in_process",
    "client_app.dispatch",
    "sklearn.datasets",
    "torch._dynamo",
]


def finish(out: Path) -> None:
    """What an operator would type: ``resume``, or ``run`` if the kill came before there was a run."""
    os.dup2(os.open(out.with_suffix(".log"), os.O_WRONLY | os.O_CREAT), sys.stderr.fileno())
    action = ["resume", str(out)] if (out / "manifest.json").exists() else ["run", *SETTINGS, "--out", str(out)]
    sys.exit(execute([*action, "--runtime", "in-process"]))


def attempt(out: Path, seconds: float | None = None) -> bool:
    """Work on a run in a new process, and say whether SIGKILL caught it after ``seconds``."""
    process = multiprocessing.get_context("forkserver").Process(target=finish, args=(out,))
    process.start()
    process.join(seconds)
    process.kill()
    process.join()
    if process.exitcode not in (0, -9):
        sys.exit(out.with_suffix(".log").read_text())
    return process.exitcode == -9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--kills", type=int, default=50)
    wanted = parser.parse_args().kills
    multiprocessing.set_forkserver_preload(PRELOADED)  # So that the instants fall in the run, not in imports.
    with tempfile.TemporaryDirectory() as scratch:
        attempt(Path(scratch, "first"))
        started = time.monotonic()
        attempt(Path(scratch, "whole"))
        duration, expected = time.monotonic() - started, Path(scratch, "whole/model.safetensors").read_bytes()
        instants, places, different = random.Random(0), Counter[str](), 0
        for index in range(10 * wanted):
            out = Path(scratch, str(index))
            if places.total() == wanted or not attempt(out, instants.random() * duration):
                continue
            path = out / "checkpoint.json"
            checkpoint = json.loads(path.read_text()) if path.exists() else {}
            places[f"{checkpoint.get('task', 0)} tasks and {checkpoint.get('round')} rounds done"] += 1
            attempt(out)
            different += (out / "model.safetensors").read_bytes() != expected
    print(*(f"{count:3} kills with {place}" for place, count in sorted(places.items())), sep="\n")
    print(f"{places.total() - different} of {places.total()} resumed runs ended with the same weights.")
    sys.exit(different > 0 or places.total() < wanted)


if __name__ == "__main__":
    main()
