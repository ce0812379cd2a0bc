"""How honest the probabilities are, and how well novelty tells unknown classes. See docs/results.md.

python -m benchmarks.judging CIFAR100.npz [--office OFFICE_CALTECH_10] [--only mini unknown] [--out DIR]
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import roc_auc_score

import can_flower
from benchmarks import reheaded
from can_flower.evaluation.metrics import mean_and_std
from server_app.runs.directory import RunDirectory
from server_app.runs.results import results_of

FIRST_IMAGES = {"train": 50, "test": 20}
"""Of each class, for DINOv2."""


def finished(preset: str, overrides: dict[str, Any], path: Path) -> dict[str, Any]:
    if path.exists() and RunDirectory.open(path).finished:
        return results_of(RunDirectory.open(path), "finished")
    return can_flower.run(preset, overrides | {"training.threads": 1}, out=path, runtime="in-process")


def show(name: str, runs: list[dict[str, Any]]) -> None:
    figures = {key: [run["evaluation"][key] for run in runs] for key in ("accuracy", "confidence", "calibration_error")}
    by_run = ", ".join(f"{each:.1f}" for each in figures["calibration_error"])
    print(
        f"{name}:", *(f"{key} {mean_and_std(each)}," for key, each in figures.items()), f"by run {by_run}", flush=True
    )


def mini(data: Path, seeds: list[int], out: Path) -> None:
    """``can-plus`` trains as ``can`` does, so its head is solved on the same run."""
    can, plus = [], []
    for seed in seeds:
        common, source = {"data.path": data, "seed": seed}, out / f"can-{seed}"
        can.append(finished("cifar100-mini", common, source))
        head = {"method.name": f"{reheaded.__name__}:METHOD", "method.source": source}
        plus.append(finished("cifar100-mini", common | head, out / f"can-plus-{seed}"))
    show("can", can)
    show("can-plus", plus)


def unknown(data: Path, out: Path) -> None:
    """DINOv2 learns 80 classes in 8 tasks, and sees the test images of all 100."""
    with np.load(data) as archive:
        part = {"class_names": archive["class_names"]}
        for split, count in FIRST_IMAGES.items():
            labels = archive[f"y_{split}"]
            rows = np.concatenate([np.flatnonzero(labels == label)[:count] for label in np.unique(labels)])
            part |= {f"x_{split}": archive[f"x_{split}"][rows], f"y_{split}": labels[rows]}
    np.savez(out / "part.npz", allow_pickle=False, **part)
    settings = {"data.path": out / "part.npz", "data.image_size": 32, "model.input_size": 168, "data.classes": 80}
    show("DINOv2, 80 classes", [finished("dinov2", settings | {"tasks.count": 8}, out / "unknown")])
    model = can_flower.load_model(out / "unknown")
    novelty, left_out = np.array(model.novelty(part["x_test"])), ~np.isin(part["class_names"], model.classes)
    strange, flagged = left_out[part["y_test"]], novelty > model.threshold
    print(f"AUROC {100 * roc_auc_score(strange, novelty):.1f}")
    print(f"Flagged: {flagged[~strange].mean():.1%} of known pictures, {flagged[strange].mean():.1%} of the others")


def office(folder: Path, out: Path) -> None:
    settings = {"data.path": folder, "data.domains": True, "data.test_share": 0.3, "federation.sites": 4}
    settings |= {"tasks.domains": ["amazon", "caltech", "webcam", "dslr"], "federation.dirichlet": 1}
    show("DINOv2, Office-Caltech-10", [finished("dinov2", settings, out / "office")])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--office", type=Path)
    parser.add_argument("--only", nargs="*", choices=("mini", "unknown"), default=("mini", "unknown"))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--out", type=Path, default=Path("runs/judging"))
    arguments = parser.parse_args()
    (out := arguments.out.resolve()).mkdir(parents=True, exist_ok=True)
    if "mini" in arguments.only:
        mini(arguments.data, arguments.seeds, out)
    if "unknown" in arguments.only:
        unknown(arguments.data, out)
    if arguments.office:
        office(arguments.office, out)


if __name__ == "__main__":
    main()
