"""What the minimum count costs on a long tail of classes over many small sites, and what masks cost in time there.

python -m benchmarks.long_tail GROCERY [--only accuracy time] [--seeds 3] [--out runs/long-tail]

GROCERY is the Grocery Store data set, as train/CLASS/ and test/CLASS/. See docs/results.md.
"""

import argparse
import time
from itertools import product
from pathlib import Path
from statistics import mean, median
from typing import Any

import numpy as np

from benchmarks.features import Described, described
from can_flower.messages import GAUSSIANS
from server_app.runs.directory import RunDirectory

CLASSES, LARGEST = 60, 70
STEEPNESS = 3.5
"""With it, half of the classes have at most five pictures more than the smallest."""
SITES = (3, 20, 50)


def long_tail(pictures: Described, smallest: int, path: Path) -> int:
    """Write the largest classes, cut down to a tail that ends at ``smallest``, and return their number of pictures."""
    training = pictures.parts == "train"
    names, counts = np.unique(pictures.classes[training], return_counts=True)
    names = names[np.argsort(-counts, kind="stable")[:CLASSES]]
    sizes = (smallest + (LARGEST - smallest) * np.linspace(1, 0, CLASSES) ** STEEPNESS).round().astype(int)
    random = np.random.RandomState(0)
    by_class = (random.permutation(np.flatnonzero(training & (pictures.classes == name))) for name in names)
    train = np.concatenate([numbers[:size] for numbers, size in zip(by_class, sizes, strict=True)])
    pictures.write_npz(train, np.flatnonzero(~training & np.isin(pictures.classes, names)), path)
    return len(train)


def accuracy(pictures: Described, out: Path, seeds: int) -> None:
    """Print, for each seed's partition, the share of pictures left out and the accuracy beside that with no minimum."""
    print("| Smallest class | Pictures | Sites | Left out, % | Accuracy | With `minimum_count=1` | Named |")
    for smallest, sites in product((10, 5), SITES):
        count = long_tail(pictures, smallest, out / "tail.npz")
        left_out, default, unlimited, named = [], [], [], 0
        for seed in range(seeds):
            common = {"data.path": out / "tail.npz", "federation.sites": sites, "federation.partition_seed": seed}
            results = pictures.run(common, out / "run")
            learnt = RunDirectory.open(out / "run").bundles()[GAUSSIANS].tensors()["counts"].sum()
            left_out.append(100 * (1 - float(learnt) / count))
            default.append(results["final_accuracy"])
            named += len(results["suspects"])
            unlimited.append(pictures.run(common | {"method.minimum_count": 1}, out / "run")["final_accuracy"])
        figures = [f"{mean(each):.1f} ({min(each):.1f} to {max(each):.1f})" for each in (left_out, default, unlimited)]
        print("|", " | ".join(map(str, [smallest, count, sites, *figures, named])), "|", flush=True)


def seconds(pictures: Described, out: Path, repeats: int) -> None:
    """Print the median times of default and unmasked runs, which take turns after one of each has warmed up."""
    long_tail(pictures, 10, out / "tail.npz")
    for descriptor in ("layers", "features"):
        common = {"data.path": out / "tail.npz", "federation.sites": max(SITES), "method.descriptor": descriptor}
        _time_in_turns(pictures, common, out, repeats)


def _time_in_turns(pictures: Described, common: dict[str, Any], out: Path, repeats: int) -> None:
    rows: dict[str, dict[str, Any]] = {"Default": {}, "Unmasked": {"federation.secure_sums": False}}
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in rows}
    for _, name in product(range(repeats + 1), rows):
        wall, processor = time.perf_counter(), time.process_time()
        pictures.run(common | rows[name], out / "run")
        times[name].append((time.perf_counter() - wall, time.process_time() - processor))
    for column, clock in enumerate(("Wall clock", "CPU time")):
        default, unmasked = (median(each[column] for each in times[name][1:]) for name in rows)
        figures = f"{default:.2f} s by default, and {unmasked:.2f} s unmasked: {default / unmasked:.2f}×"
        print(f"{clock} with {common['method.descriptor']}: {figures}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("grocery", type=Path)
    parser.add_argument("--only", nargs="+", choices=("accuracy", "time"), default=("accuracy", "time"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--features", type=Path, default=Path("runs/features"), help="where features are kept")
    parser.add_argument("--out", type=Path, default=Path("runs/long-tail"))
    arguments = parser.parse_args()
    (out := arguments.out.resolve()).mkdir(parents=True, exist_ok=True)
    pictures = described(arguments.grocery, arguments.features)
    for section in arguments.only:
        {"accuracy": accuracy, "time": seconds}[section](pictures, out, arguments.seeds)


if __name__ == "__main__":
    main()
