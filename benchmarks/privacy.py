"""What noise costs in accuracy, and masks in time. See docs/results.md.

python -m benchmarks.privacy CIFAR100.npz [--only noise masks] [--out DIR]
"""

import argparse
import shutil
from pathlib import Path
from statistics import median
from typing import Any

import can_flower
from benchmarks.features import Described, described
from benchmarks.whole import round_seconds
from can_flower.evaluation.metrics import mean_and_std

MASKED: dict[str, dict[str, Any]] = {
    "The small CNN": {"training.rounds": 4},
    "ResNet-18": {"training.rounds": 2, "model.name": "resnet18", "data.classes": 2},
}


def run(preset: str, overrides: dict[str, Any], path: Path) -> dict[str, Any]:
    shutil.rmtree(path, ignore_errors=True)
    quiet = {"training.threads": 1, "report.html": False, "data.calibration": 0}
    return can_flower.run(preset, overrides | quiet, out=path, runtime="in-process")


def noise(pictures: Described, out: Path, repeats: int) -> None:
    common = {"data.path": pictures.write_split(out / "numbered.npz"), "tasks.count": 5, "federation.sites": 5}
    rows: dict[str, dict[str, Any]] = {"No noise": {}}
    rows["No noise, with a private run's features"] = {"method.descriptor": "features", "method.unit_length": True}
    for secure in (True, False):
        rows |= {
            f"ε = {epsilon}, secure sums {secure}": {"privacy.epsilon": epsilon, "federation.secure_sums": secure}
            for epsilon in (8, 1)
        }
    for name, row in rows.items():
        runs = [pictures.run(common | row, out / "run") for _ in range(repeats if "privacy.epsilon" in row else 1)]
        print(f"{name}: {mean_and_std([each['final_accuracy'] for each in runs])}", flush=True)


def masks(data: Path, out: Path, repeats: int) -> None:
    """Plain and masked runs take turns. A run's first round, which loads the images, is left out."""
    for name, row in MASKED.items():
        seconds: dict[bool, list[float]] = {False: [], True: []}
        common = {"data.path": data, "method.name": "finetune", "tasks.count": 1, "data.classes": 5} | row
        for secure in [False, True] * repeats:
            run("cifar100-mini", common | {"federation.secure_sums": secure}, out / "run")
            seconds[secure] += round_seconds(out / "run", 1)[1:]
        plain, masked = map(median, seconds.values())
        print(f"{name}: {plain:.2f} s a round, and {masked:.2f} s with masks: {masked / plain:.2f}×", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=("noise", "masks"), default=("noise", "masks"))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--input-size", type=int, help="fewer pixels than the preset's, to save time")
    parser.add_argument("--features", type=Path, default=Path("runs/features"), help="where features are kept")
    parser.add_argument("--out", type=Path, default=Path("runs/privacy"))
    arguments = parser.parse_args()
    (out := arguments.out.resolve()).mkdir(parents=True, exist_ok=True)
    if "noise" in arguments.only:
        noise(described(arguments.data, arguments.features, input_size=arguments.input_size), out, arguments.repeats)
    if "masks" in arguments.only:
        masks(arguments.data.resolve(), out, arguments.repeats)


if __name__ == "__main__":
    main()
