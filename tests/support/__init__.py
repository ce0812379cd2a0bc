"""Small data, and short ways to run the product on it."""

import json
import os
import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from can_flower import load_model
from can_flower.config import Preprocessing, TrainingSettings
from can_flower.data.images import ImageSet, normalisation
from can_flower.training.compute import Compute
from server_app.runtimes import in_process
from server_app.settings.reading import load_settings, parse_overrides
from server_app.training import actions
from server_app.training.runner import Runner

ROOT = Path(__file__).parents[2]
COLOURS = {
    "blue": (30, 30, 220),
    "cyan": (30, 220, 220),
    "green": (30, 220, 30),
    "pink": (220, 30, 220),
    "red": (220, 30, 30),
    "yellow": (220, 220, 30),
}
TINY = """\
method:
  name: can
  buffer_size: 12
  profile_steps: 2
  replay_views: 2
  head_weight: 0.5
  synthesis: {width: 4, warmup_rounds: 1, rounds: 2, steps: 2, batch_size: 18, reference_steps: 1}
data: {path: shapes.npz, image_size: 8, augmentation: {padding: 1}}
tasks: {count: 3}
federation: {sites: 3, dirichlet: 1, wait: 0.05, deadline: 120, secure_sums: false, defence: none}
model: {name: cnn}
training: {rounds: 2, epochs: 2, batch_size: 16, threads: 1, device: cpu, precision: float32}
report: {html: false}
by_method:
  af-fcl: {method: {flow_width: 8, adam_lr: 0.003}}
  cfed: {method: {public_size: 16, server_epochs: 1}}
  dddr:
    method: {diffusion_model: HERE/diffusion, diffusion_size: 8, projection_width: 8, replay_batch_size: 8,
      inversion_rounds: 1, inversion_steps: 1, inversion_batch_size: 2, images_per_class: 3, sampling_steps: 1}
  fedcil: {method: {gan_width: 16, gan_batch_size: 2, consolidation_steps: 1, adam_lr: 0.003}}
  fedweit: {method: {adam_lr: 0.003}}
  fot: {method: {sketch_factor: 0.1}}
  glfc: {method: {rebuild_steps: 1, perturbation_steps: 1}}
  lander: {method: {text_encoder: HERE/text}}
  mfcl: {method: {replay_batch_size: 4}}
  re-fed: {method: {passes: 1}}
  sr-fdil: {method: {gan_rounds: 1, gan_steps: 1}}
"""
CPU = Compute.choose(TrainingSettings(device="cpu", threads=1, precision="float32"))
PRECISIONS = ["float32", "bfloat16"]
"""A test names its precision, because what ``auto`` picks depends on the CPU."""
CUDA = pytest.param(
    "cuda", marks=[pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
)


def pictures(name, count, seed=0, size=8):
    """Noisy squares of a class's colour."""
    noise = np.random.default_rng([seed, *name.encode()]).integers(-30, 30, (count, size, size, 3))
    return (np.array(COLOURS.get(name, (128, 128, 128))) + noise).astype(np.uint8)


def no_noise(count, scale):
    """It stands in for the sampler, whose draws no seed can repeat."""
    return torch.zeros(count, dtype=torch.int64)


def arrays():
    content = {"class_names": np.array(list(COLOURS))}
    for seed, (split, count) in enumerate([("train", 30), ("test", 10)]):
        content[f"x_{split}"] = np.concatenate([pictures(name, count, seed) for name in COLOURS])
        content[f"y_{split}"] = np.arange(len(COLOURS)).repeat(count)
    return content


def write_class(folder, images):
    folder.mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(images):
        Image.fromarray(image).save(folder / f"{index:03}.png")


def write_folders(root, names, train=20, test=5, seed=0):
    for name in names:
        write_class(root / "train" / name, pictures(name, train, seed))
        if test:
            write_class(root / "test" / name, pictures(name, test, seed + 100))
    return root


def image_set(pixels, labels, compute=CPU):
    return ImageSet.of(torch.as_tensor(pixels), torch.as_tensor(labels), *normalisation(Preprocessing()), compute)


def runtime(grid):
    return in_process.open_grid if grid is None else lambda _: nullcontext(grid)


def train(config, out, *overrides, grid=None):
    return actions.run(load_settings(str(config), overrides, Path.cwd()), out, runtime(grid))


def resume(out, *overrides, grid=None):
    return actions.resume(out, parse_overrides(overrides, Path.cwd()), runtime(grid))


def extend(out, *overrides, grid=None):
    return actions.extend(out, parse_overrides(overrides, Path.cwd()), runtime(grid))


def interrupt(monkeypatch):
    """Make the next run stop as its second task begins."""

    def learn(runner, task, title, proceed=Runner._learn):
        if task.index:
            monkeypatch.setattr(Runner, "_learn", proceed)
            raise KeyboardInterrupt
        proceed(runner, task, title)

    monkeypatch.setattr(Runner, "_learn", learn)
    return pytest.raises(KeyboardInterrupt)


def weights(out):
    return (out / "model.safetensors").read_bytes()


def results(out):
    return json.loads((out / "results.json").read_text())


def hits_within_tasks(out, count, backbone=None):
    """For each class, how many of ``count`` new pictures the model after its task picks out of that task's classes."""
    hits = {}
    for number, names in enumerate(results(out)["tasks"], start=1):
        predictor = load_model(out / f"tasks/{number}", backbone=backbone)
        labels = [predictor.classes.index(name) for name in names]
        for index, name in enumerate(names):
            scores = predictor(torch.from_numpy(pictures(name, count, seed=9)))[:, labels]
            hits[name] = int((scores.argmax(1) == index).sum())
    return hits


def rounds(out):
    log = out / "rounds.jsonl"
    return [json.loads(line) for line in log.read_text().splitlines()] if log.exists() else []


def program(name):
    """A program's path. Its absence skips the test, but fails it in CI."""
    if path := shutil.which(name):
        return path
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
