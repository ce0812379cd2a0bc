"""The figures of docs/results.md. Finished runs are skipped, and broken ones are resumed.

python -m benchmarks.accuracy CIFAR100.npz [--only can lwf ...] [--seeds 0 1 2]
"""

import argparse
import json
import statistics
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import reheaded
from can_flower.data.tasks import class_order, split_evenly
from server_app import actions
from server_app.cli import in_process
from server_app.settings import load_settings

BARE = [
    *("method.bn_weight=0", "method.gap_weight=0.67", "method.cross_entropy=all", "method.alpha_current=0.2"),
    *("method.feature_weight=0", "method.real_distillation=0", "method.head_weight=0", "method.class_count=task"),
]
PLAIN_HEAD = ["method.descriptor=features", "method.mirror=false", "method.shrinkage=0.05"]


def experiments(data: Path) -> dict[str, tuple[list[str], dict[str, list[str]]]]:
    """For each training run of ``cifar100-mini``, its overrides and the Gaussian heads to try on it."""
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
        "can-plus": (["method.name=can-plus"], {}),
        "lwf": (["method.name=lwf", "method.distillation_weight=6"], plus),
        "finetune": (["method.name=finetune"], plus),
        "joint": (["method.name=joint"], plus),
        "bare": (BARE, {}),
        "other-classes": ([f"tasks.classes={json.dumps(next_twenty)}"], plus),
        "dirichlet-0.1": (["federation.dirichlet=0.1"], plus),
        "100-classes": (["data.classes=100", "tasks.count=10"], plus),
    }


def finish(out: Path, overrides: list[str]) -> dict[str, Any]:
    if (out / "manifest.json").exists():
        return actions.resume(out, {}, in_process.launch)
    return actions.run(load_settings("cifar100-mini", overrides, Path.cwd()), out, in_process.launch)


def spread(runs: list[dict[str, Any]], key: str) -> str:
    figures = [run[key] for run in runs if run[key] is not None]
    if len(figures) < 2:
        return "".join(f"{figure:.1f}" for figure in figures)
    return f"{statistics.mean(figures):.1f} ± {statistics.stdev(figures):.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--only", nargs="+")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/accuracy"))
    arguments = parser.parse_args()

    table: dict[str, list[dict[str, Any]]] = {}
    for name, (overrides, heads) in experiments(arguments.data).items():
        for seed in arguments.seeds if name in (arguments.only or [name]) else []:
            common = [f"data.path={arguments.data}", f"seed={seed}", "training.threads=1", "report.html=false"]
            source = arguments.out.resolve() / f"{name}-{seed}"
            table.setdefault(name, []).append(finish(source, [*common, *overrides]))
            common += [each for each in overrides if each.startswith(("data.", "federation."))]
            common += [f"method.name={reheaded.__name__}:METHOD", f"method.source={source}"]
            common += [f"tasks.classes={json.dumps(table[name][-1]['tasks'])}"]
            for head, changes in heads.items():
                out = source.with_name(f"{source.name} {head}")
                table.setdefault(f"{name}, {head}", []).append(finish(out, [*common, *changes]))
    print("| Run | Final by seed | Final | Average | Forgetting |\n|---|---|---|---|---|")
    for name, runs in table.items():
        cells = [spread(runs, key) for key in ("final_accuracy", "average_accuracy", "forgetting")]
        print("|", " | ".join([name, ", ".join(f"{run['final_accuracy']:.1f}" for run in runs), *cells]), "|")


if __name__ == "__main__":
    main()
