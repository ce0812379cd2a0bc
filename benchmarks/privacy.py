"""What noise costs in accuracy, and masks in time. See docs/results.md.

python -m benchmarks.privacy CIFAR100.npz [--only noise masks] [--out DIR]

DINOv2 describes every image once. The runs then get each image's number in place of its pixels, and a backbone that
looks the features up, so that all else is the product's own path.
"""

import argparse
import os
import shutil
from pathlib import Path
from statistics import median
from typing import Any, cast

import numpy as np
import torch
from torch import nn
from torch.ao import quantization

import can_flower
from benchmarks.features import LOOKED_UP, TABLE, numbered
from benchmarks.whole import round_seconds
from can_flower.console import track
from can_flower.data.images import normalisation
from can_flower.evaluation.metrics import mean_and_std
from can_flower.models.classifier import Classifier, with_published
from can_flower.models.huggingface import TransformersBackbone
from server_app.settings.reading import load_settings

INPUT_SIZE = 168
MASKED: dict[str, dict[str, Any]] = {
    "The small CNN": {"training.rounds": 4},
    "ResNet-18": {"training.rounds": 2, "model.name": "resnet18", "data.classes": 2},
}


@torch.no_grad()
def extract(data: Path, pixels: np.ndarray) -> np.ndarray:
    """With linear layers in 8 bits, to save time. Their scales follow the input, so each image goes alone."""
    overrides = [f"data.path={data}", "data.image_size=32", f"model.input_size={INPUT_SIZE}"]
    settings = with_published(load_settings("dinov2", overrides, Path.cwd()))
    network, (scale, offset) = Classifier.initial(settings).eval().backbone, normalisation(settings.data)
    embeddings = cast(TransformersBackbone, network).network.embeddings
    tokens = torch.zeros(1, 1 + (INPUT_SIZE // embeddings.patch_size) ** 2, network.width)
    positions = embeddings.interpolate_pos_encoding(tokens, INPUT_SIZE, INPUT_SIZE)
    embeddings.interpolate_pos_encoding = lambda *arguments: positions  # Or it is computed anew for every image.
    network = quantization.quantize_dynamic(network, {nn.Linear: quantization.per_channel_dynamic_qconfig})
    images = track(torch.from_numpy(pixels).split(1), "Features")
    return torch.cat([network((image * scale + offset).permute(0, 3, 1, 2)).clone() for image in images]).numpy()


def numbered_copy(data: Path, out: Path) -> Path:
    """The same classes and splits, with each image's number as its colour."""
    os.environ[TABLE] = str(features := out / f"features-{INPUT_SIZE}.npy")
    with np.load(data) as archive:
        content = {name: archive[name] for name in ("y_train", "y_test", "class_names")}
        if not features.exists():
            np.save(features, extract(data, np.concatenate([archive["x_train"], archive["x_test"]])))
    pictures = numbered(np.arange(len(content["y_train"]) + len(content["y_test"])))
    content["x_train"], content["x_test"] = np.split(pictures, [len(content["y_train"])])
    np.savez(out / "numbered.npz", allow_pickle=False, **content)
    return out / "numbered.npz"


def run(preset: str, overrides: dict[str, Any], path: Path) -> dict[str, Any]:
    shutil.rmtree(path, ignore_errors=True)
    quiet = {"training.threads": 1, "report.html": False, "data.calibration": 0}
    return can_flower.run(preset, overrides | quiet, out=path, runtime="in-process")


def noise(data: Path, out: Path, repeats: int) -> None:
    common = LOOKED_UP | {"data.path": numbered_copy(data, out), "tasks.count": 5, "federation.sites": 5}
    rows: dict[str, dict[str, Any]] = {"No noise": {}, "No noise, unit length": {"method.unit_length": True}}
    for secure in (True, False):
        rows |= {
            f"ε = {epsilon}, secure sums {secure}": {"privacy.epsilon": epsilon, "federation.secure_sums": secure}
            for epsilon in (8, 1)
        }
    for name, row in rows.items():
        runs = [run("dinov2", common | row, out / "run") for _ in range(repeats if "privacy.epsilon" in row else 1)]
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
    parser.add_argument("--out", type=Path, default=Path("runs/privacy"))
    arguments = parser.parse_args()
    (out := arguments.out.resolve()).mkdir(parents=True, exist_ok=True)
    for section in arguments.only:
        {"noise": noise, "masks": masks}[section](arguments.data.resolve(), out, arguments.repeats)


if __name__ == "__main__":
    main()
