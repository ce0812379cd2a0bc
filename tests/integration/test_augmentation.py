"""The presets for users' own images erase nothing that tells classes apart."""

import numpy as np
import pytest

from server_app.settings.reading import PRESETS, load_settings
from tests import support

SMALL = ("training.threads=1", "training.precision=float32", "report.html=false", "federation.sites=1")
TRAINED = ("method.name=finetune", "model.name=cnn", "training.rounds=1", "training.epochs=12", "data.calibration=0")


def arrow(random, left):
    image = random.integers(0, 40, (16, 16))
    row, start = random.integers(5, 11), random.integers(1, 4)
    image[row, start : start + 11] = 255
    for step in range(4):
        image[row - step : row + step + 1, start + step] = 255
    return image if left else image[:, ::-1]


def shade(random, usual):
    return random.integers(-5, 5, (16, 16)) + (150 if usual else random.choice([130, 170]))


def dot(random, centred):
    image = np.zeros((16, 16))
    image[7:9, 7 + 2 * (not centred) :][:, :2] = random.integers(200, 255, (2, 2))
    return image


def accuracy(tmp_path, draw, preset, *overrides):
    random, content = np.random.default_rng(0), {}
    for split, count in [("train", 64), ("test", 40)]:
        content[f"y_{split}"] = np.arange(count) % 2
        content[f"x_{split}"] = np.array([draw(random, label) for label in content[f"y_{split}"]], np.uint8)
    np.savez(tmp_path / "data.npz", **content)
    settings = (f"data.path={tmp_path}/data.npz", "data.image_size=16", *SMALL, *overrides)
    return support.train(preset, tmp_path / "run", *settings)["accuracy"][0][0]


def test_patch_filters_tell_left_from_right(tmp_path):
    assert accuracy(tmp_path, arrow, "patches", "model.name=patches-small") >= 95


@pytest.mark.parametrize("draw", [arrow, shade, dot])
def test_a_trained_network_tells_direction_brightness_and_position(tmp_path, draw):
    assert accuracy(tmp_path, draw, "folders", *TRAINED, "training.batch_size=16") >= 95


@pytest.mark.parametrize("preset", [name for name, path in PRESETS.items() if path.parent.name == "presets"])
def test_no_preset_for_users_mirrors(preset, tmp_path):
    assert not load_settings(preset, [], tmp_path).data.augmentation.flip
