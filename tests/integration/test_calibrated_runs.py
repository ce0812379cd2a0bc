"""Calibration and unknown pictures, in whole runs."""

import csv
import io
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from safetensors.torch import load

from can_flower import load_model
from can_flower.data.split import DataSplit
from can_flower.data.tasks import Task
from can_flower.errors import InputError
from can_flower.messages import decode
from can_flower.messages.envelope import Envelope
from can_flower.models.export import export_onnx
from client_app.site.kinds import PartitionSite
from server_app.reports.predictions import write_predictions
from server_app.settings.reading import load_settings
from tests import support
from tests.support.grids import Hosts, Recording
from tests.support.leaks import leaks_in

pytestmark = pytest.mark.xdist_group("calibrated")

NAMES = ["red", "green", "blue", "yellow"]
TASKS = "tasks.classes=[[red,green],[blue,yellow]]"


def mislabelled(count, seed):
    """Every fourth picture of a class shows the other class of its task, so no model is right more than 75%."""
    shown = [NAMES[label ^ (index % 4 == 0)] for label in range(4) for index in range(count)]
    pixels = np.concatenate([support.pictures(name, 1, seed * 10_000 + index) for index, name in enumerate(shown)])
    return pixels, np.arange(4).repeat(count)


@pytest.fixture(scope="module")
def noisy(tmp_path_factory):
    path = tmp_path_factory.mktemp("noisy") / "noisy.npz"
    (x_train, y_train), (x_test, y_test) = mislabelled(300, 1), mislabelled(100, 2)
    np.savez(path, x_train=x_train, y_train=y_train, x_test=x_test, y_test=y_test, class_names=np.array(NAMES))
    return f"data.path={path}"


@pytest.fixture(scope="module")
def closed(config, noisy, tmp_path_factory):
    run, grid = tmp_path_factory.mktemp("closed") / "run", Recording()
    support.train(config, run, noisy, TASKS, "method.name=closed-form", grid=grid)
    return run, grid.traffic


def test_closed_form_becomes_honest_and_loses_no_image(config, noisy, closed, tmp_path):
    run, traffic = closed
    plain = support.train(config, tmp_path, noisy, TASKS, "method.name=closed-form", "data.calibration=0")
    results = support.results(run)

    assert results["evaluation"]["calibration_error"] < plain["evaluation"]["calibration_error"] - 5
    assert results["evaluation"]["confidence"] == pytest.approx(results["final_accuracy"], abs=7)
    assert plain["temperature"] is None and results["temperature"] > 1
    torch.testing.assert_close(load(support.weights(run)), load(support.weights(tmp_path)), rtol=1e-3, atol=1e-3)
    assert not leaks_in(traffic)


def test_the_backbone_travels_once_for_sums_and_calibration(closed):
    requests = [decode(message.content) for message in closed[1][::2]]

    assert sum("describer" in payload.bundles for payload, _ in requests) == 3
    assert sum("scored_head" in payload.bundles for payload, _ in requests) == 3 * 2


def test_a_trained_head_is_calibrated_on_images_that_it_never_trained_on(config, noisy, tmp_path):
    results = support.train(config, tmp_path, noisy, "tasks.count=1", "method.name=finetune", "training.epochs=1")

    kept_back = load_model(tmp_path).model.calibration.images
    assert 80 < kept_back < 160 and support.rounds(tmp_path)[-1]["examples"] == 1200 - kept_back
    assert results["evaluation"]["confidence"] == pytest.approx(results["final_accuracy"], abs=7)


def test_keeping_images_back_changes_no_sites_share_of_the_others(config, noisy, tmp_path):
    def rows(fraction):
        settings = load_settings(str(config), [noisy], tmp_path)
        envelope = Envelope(settings=settings, run="0" * 32, partition=1, split=DataSplit(calibration=fraction))
        images = PartitionSite("site-2", envelope.model_copy(update={"directory": str(tmp_path)})).images(support.CPU)
        return set(images.training(Task([NAMES])).rows.tolist())

    assert rows(0.1) < rows(0)


@pytest.mark.parametrize("method", ["closed-form", "finetune"])
def test_a_calibrated_run_resumes_to_the_same_bits(config, noisy, tmp_path, monkeypatch, method):
    overrides = [noisy, TASKS, f"method.name={method}", "training.rounds=1", "training.epochs=1"]
    support.train(config, tmp_path / "whole", *overrides)
    with support.interrupt(monkeypatch):
        support.train(config, tmp_path / "cut", *overrides)

    assert support.resume(tmp_path / "cut")["temperature"]
    assert support.weights(tmp_path / "cut") == support.weights(tmp_path / "whole")


def test_a_task_whose_images_are_gone_keeps_its_sums(config, tmp_path):
    hosts, run = Hosts(tmp_path, ["north"]), tmp_path / "run"
    overrides = ["data.source=folders", "data.path=null", "federation.sites=1", "data.holdout=0.5", "tasks.count=1"]
    support.write_folders(tmp_path / "north/data", ["red", "green", "blue", "pink"], train=20, test=0)
    support.train(config, run, *overrides, "method.name=finetune", grid=hosts)
    first = load_model(run).model.calibration.images
    shutil.rmtree(tmp_path / "north/data")
    support.write_folders(tmp_path / "north/data", ["cyan", "yellow"], train=20, test=0)

    results = support.extend(run, grid=hosts)

    assert load_model(run).model.calibration.images == first + results["evaluation"]["images"] > first >= 20
    assert results["sites"] == {"north": {"accuracy": results["evaluation"]["accuracy"], "alone": None}}


def test_about_a_twentieth_of_known_pictures_and_all_strange_ones_are_unknown(config, tmp_path):
    def pictures(names, count, seed):
        return np.concatenate([support.pictures(name, count, seed) for name in names])

    arrays = {"x_train": pictures(NAMES, 400, 1), "y_train": np.arange(4).repeat(400), "class_names": np.array(NAMES)}
    np.savez(tmp_path / "clean.npz", **arrays)
    support.train(config, tmp_path / "run", f"data.path={tmp_path}/clean.npz", TASKS, "method.name=closed-form")
    model, known, strange = load_model(tmp_path / "run"), pictures(NAMES, 100, 2), pictures(["grey", "pink"], 10, 2)
    export_onnx(model, tmp_path / "model.onnx", unknown=True)
    both = np.concatenate([known, strange])

    probabilities, novelty, unknown = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": both})

    assert 0.02 <= np.mean(model.unknown(known)) <= 0.1 and all(model.unknown(strange))
    np.testing.assert_allclose(novelty, model.novelty(both), atol=1e-5)
    np.testing.assert_allclose(probabilities, model(torch.from_numpy(both)).detach(), atol=1e-3)
    assert (unknown == (novelty > model.threshold)).all()


def test_predict_gives_a_row_for_each_of_the_likeliest_classes(closed, tmp_path):
    support.write_class(tmp_path, support.pictures("grey", 1))

    def printed(*flags):
        write_predictions(load_model(closed[0]), [tmp_path], output := io.StringIO(), *flags)
        return list(csv.DictReader(io.StringIO(output.getvalue())))

    (plain,), rows = printed(), printed(9, True)

    assert list(plain) == ["path", "class", "probability"] and plain.items() < rows[0].items()
    figures = [float(row["probability"]) for row in rows]
    assert sorted(row["class"] for row in rows) == sorted(NAMES) and figures == sorted(figures, reverse=True)
    assert sum(figures) == pytest.approx(1, abs=1e-3) and {row["unknown"] for row in rows} == {"true"}
    with pytest.raises(InputError, match="--top must be at least 1"):
        printed(0)


def test_a_model_without_a_threshold_says_so(reference):
    with pytest.raises(InputError, match=r"no threshold .* data\.calibration"):
        load_model(reference).unknown(support.pictures("red", 1))
