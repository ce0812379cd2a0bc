"""What CAN's experts and budgets are worth on ``cifar100-mini``, on validation images. See docs/results.md.

python -m benchmarks.navigation CIFAR100.npz [--only can neither ...] [--skews 0.1 0.05] [--seeds 0 1 2] [--out DIR]
"""

import argparse
from itertools import product
from pathlib import Path
from statistics import fmean

from benchmarks import examined
from benchmarks.running import finished_run
from can_flower.evaluation.metrics import mean_and_std
from server_app.runs.results import results_of

VARIANTS = {
    "can": ["method.measure=true"],
    "neither": ["method.experts=false", "method.adaptive_budgets=false"],
    "specialists": ["method.guide=specialists"],
    "sharp": ["method.power=4"],
    "reversed": ["method.power=-2"],
    "best": ["method.guide=best experts", "method.weights=validation"],
}


def figures_of(path: Path, overrides: list[str]) -> dict[str, float]:
    """A run's final accuracy, and the mean over its tasks of each measurement."""
    results = results_of(finished_run(path, "cifar100-mini", overrides), "finished")
    measured: dict[str, list[float]] = {}
    for task in filter(None, results.get("figures", [])):
        for name, values in task.items():
            measured.setdefault(name, []).extend(values)
    return {"final accuracy": results["final_accuracy"]} | {name: fmean(each) for name, each in measured.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    parser.add_argument("--skews", nargs="+", type=float, default=[0.1, 0.05])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/navigation"))
    arguments = parser.parse_args()

    common = [f"data.path={arguments.data}", "data.holdout=0.2", "training.threads=1", "report.html=false"]
    common.append(f"method.name={examined.__name__}:METHOD")
    table: dict[str, dict[float, list[float]]] = {}
    for seed, skew, variant in product(arguments.seeds, arguments.skews, arguments.only):
        overrides = [*common, f"seed={seed}", f"federation.dirichlet={skew}", *VARIANTS[variant]]
        for name, figure in figures_of(arguments.out / f"{variant}-{skew}-{seed}", overrides).items():
            table.setdefault(f"{variant} | {name}", {}).setdefault(skew, []).append(figure)
    print("| Run | Figure |", *(f"Dirichlet {skew} |" for skew in arguments.skews))
    print("|---" * (2 + len(arguments.skews)) + "|")
    for name, by_skew in sorted(table.items()):
        print(f"| {name} |", *(f"{mean_and_std(by_skew[skew])} |" for skew in arguments.skews))


if __name__ == "__main__":
    main()
