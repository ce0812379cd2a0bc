"""The figures of docs/results.md. It shares the runs of ``sweep mini``, skips finished ones and resumes broken ones.

python -m benchmarks.accuracy CIFAR100.npz [--only can lwf ...] [--seeds 0 1 2] [--out runs/mini]
"""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import reheaded
from can_flower.data.tasks import class_order, split_evenly
from can_flower.evaluation.metrics import mean_and_std
from server_app.runtimes import in_process
from server_app.settings.reading import parse_overrides
from server_app.sweeps.file import read_sweep
from server_app.sweeps.running import stored_run
from server_app.training import actions

BARE = [
    *("method.bn_weight=0", "method.gap_weight=0.67", "method.cross_entropy=all", "method.alpha_current=0.2"),
    *("method.feature_weight=0", "method.real_distillation=0", "method.head_weight=0", "method.class_count=task"),
]
PLAIN_HEAD = ["method.descriptor=features", "method.mirror=false", "method.shrinkage=0.05"]
FIGURES = ("final_accuracy", "average_accuracy", "forgetting")


def experiments(data: Path) -> dict[str, tuple[list[str], dict[str, list[str]]]]:
    """For each training run of ``cifar100-mini``, its overrides (none if the sweep has it) and the heads to try."""
    with np.load(data) as archive:
        next_twenty = split_evenly(class_order(archive["class_names"].tolist(), 2023)[20:40], 4)
    plus: dict[str, list[str]] = {"can-plus head": []}
    parts = {
        "plain head, no drift": [*PLAIN_HEAD, "method.drift_ridge=1e9"],
        "plain head": PLAIN_HEAD,
        "head on stages": ["method.mirror=false"],
    }
    return {
        "can": ([], parts | plus),
        "can-plus": ([], {}),
        **{name: ([], plus) for name in ("lwf", "finetune", "joint")},
        "bare": (BARE, {}),
        "other-classes": ([f"tasks.classes={json.dumps(next_twenty)}"], plus),
        "dirichlet-0.1": (["federation.dirichlet=0.1"], plus),
        "100-classes": (["data.classes=100", "tasks.count=10"], plus),
    }


def finish(out: Path, row: str, seed: int, overrides: list[str]) -> dict[str, Any]:
    (trial,) = read_sweep("mini", parse_overrides(overrides, Path.cwd()), only=[row], seeds=[seed]).trials
    if stored_run(trial, out):
        return actions.resume(out / trial.folder, {"method.name": trial.settings.method["name"]}, in_process.open_grid)
    return actions.run(trial.settings, out / trial.folder, in_process.open_grid)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/mini"))
    arguments = parser.parse_args()

    table: dict[str, list[dict[str, Any]]] = {}
    for name, (overrides, heads) in experiments(arguments.data).items():
        for seed in arguments.seeds if name in (arguments.only or [name]) else []:
            common = [f"data.path={arguments.data}", "training.threads=1", "report.html=false"]
            out, row = (arguments.out / "accuracy" / name, "can") if overrides else (arguments.out, name)
            table.setdefault(name, []).append(finish(out, row, seed, [*common, *overrides]))
            common += [each for each in overrides if each.startswith(("data.", "federation."))]
            common += [f"method.name={reheaded.__name__}:METHOD", f"method.source={out.resolve() / row}/seed-{seed}"]
            common += [f"tasks.classes={json.dumps(table[name][-1]['tasks'])}"]
            for head, changes in heads.items():
                out = arguments.out / "accuracy" / f"{name} {head}"
                table.setdefault(f"{name}, {head}", []).append(finish(out, "can", seed, [*common, *changes]))
    print("| Run | Final by seed | Final | Average | Forgetting |\n|---|---|---|---|---|")
    for name, runs in table.items():
        cells = [str(mean_and_std([run[key] for run in runs]) or "") for key in FIGURES]
        print("|", " | ".join([name, ", ".join(f"{run['final_accuracy']:.1f}" for run in runs), *cells]), "|")


if __name__ == "__main__":
    main()
