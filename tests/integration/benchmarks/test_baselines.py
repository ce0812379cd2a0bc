"""The folders, settings and measures of benchmarks.baselines."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks import baselines
from benchmarks.baselines import digits, drawings
from benchmarks.baselines.__main__ import PROTOCOLS
from server_app.settings.reading import load_settings


def numbered(first):
    """Five images of each digit, each with its own shade."""
    shades = np.arange(first, first + 50, dtype=np.uint8)
    return digits.Split(np.tile(shades[:, None, None], (1, 2, 2)), shades % 10)


def test_each_site_has_its_own_images_and_order_of_digits(tmp_path, monkeypatch):
    monkeypatch.setattr(digits, "PAIR_COUNTS", (1, 1))

    digits.write_pairs(tmp_path, digits.Mnist(numbered(0), numbered(100)))

    shades = {path: Image.open(path).getpixel((0, 0)) for path in tmp_path.glob("*/*/train/*/*.png")}
    assert sorted(shades.values()) == list(range(50))
    assert all(shade % 10 == int(path.parent.name) for path, shade in shades.items())
    first_tasks = [frozenset(each.name for each in task.iterdir()) for task in tmp_path.glob("*/task-1/train")]
    assert [len(each) for each in first_tasks] == [2] * 5 and len(set(first_tasks)) > 1


def test_validation_images_are_neither_trained_on_nor_test_images(tmp_path):
    np.savez(tmp_path / "mnist.npz", x_train=np.arange(12), y_train=np.arange(12))

    mnist = digits.Mnist.read(tmp_path / "mnist.npz", validation=True)

    assert (mnist.train.images.tolist(), mnist.test.images.tolist()) == (list(range(10)), [10, 11])


def test_variety_is_the_distance_to_the_nearest_image_of_the_same_digit():
    spread, collapsed = [0.0, 1.0, 5.0], [1.0, 1.0, 1.0]

    assert drawings.nearest_distance(torch.tensor([spread, collapsed]).view(2, 3, 1, 1)) == pytest.approx(6 / 6)


@pytest.mark.parametrize("baseline", PROTOCOLS)
def test_a_baseline_and_finetune_differ_in_no_setting_but_their_own_and_the_rate(baseline, tmp_path):
    def shared(method):
        config = Path(baselines.__file__).with_name(f"{baseline}.yaml")
        settings = load_settings(str(config), [f"method.name={method}", f"data.path={tmp_path}"], tmp_path)
        return settings.model_dump(exclude={"method": True, "training": {"lr"}, "model": {"hidden_layers"}})

    assert shared(baseline) == shared("finetune")
