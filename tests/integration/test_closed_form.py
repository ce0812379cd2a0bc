"""The Gaussian head and pretrained backbones, in whole runs."""

import json
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load, save_file

from can_flower import load_model
from can_flower.errors import InputError
from can_flower.messages import ANSWER, decode
from can_flower.models.export import export_onnx
from server_app.runs.directory import RunDirectory
from tests import support
from tests.integration.test_deployed_sites import Hosts
from tests.integration.test_runs import Recording

CLOSED = ("method.name=closed-form", "method.descriptor=features")


@settings(max_examples=8)
@given(
    order=st.permutations(list(support.COLOURS)),
    cuts=st.sets(st.integers(1, 5), max_size=3),
    sites=st.integers(1, 6),
    dirichlet=st.sampled_from(["null", "0.01", "0.5"]),
    random_features=st.sampled_from([0, 40]),
)
def test_closed_form_equals_centralised_training(config, order, cuts, sites, dirichlet, random_features):
    tasks = [part.tolist() for part in np.split(np.array(order), sorted(cuts))]
    overrides = [f"tasks.classes={json.dumps(tasks)}", f"federation.sites={sites}", f"federation.dirichlet={dirichlet}"]
    with tempfile.TemporaryDirectory() as out:
        options = ["method.minimum_count=1", "method.shrinkage=0.05", f"method.random_features={random_features}"]
        support.train(config, Path(out), *CLOSED, *overrides, *options)
        predictor = load_model(out)

    # The textbook discriminant, from all of the images at once.
    content = support.arrays()
    inputs = (torch.from_numpy(content["x_train"]) * predictor.scale + predictor.offset).permute(0, 3, 1, 2)
    features = predictor.model.backbone(inputs).detach().double().numpy()
    names = content["class_names"][content["y_train"]]
    means = np.stack([features[names == name].mean(0) for name in order])
    covariance = np.cov((features - means[[order.index(name) for name in names]]).T, bias=True)
    weight = means @ np.linalg.inv(covariance + 0.05 * np.trace(covariance) / len(covariance) * np.eye(len(covariance)))

    head = predictor.model.head.requires_grad_(False)
    assert predictor.classes == order
    np.testing.assert_allclose(head.weight, weight, atol=1e-4 * np.abs(weight).max())
    np.testing.assert_allclose(head.bias, -(weight * means).sum(1) / 2, rtol=1e-4)


def test_closed_form_has_one_exchange_per_task_and_sends_the_backbone_once(config, tmp_path):
    grid = Recording()
    support.train(config, tmp_path, *CLOSED, grid=grid)

    sent = [
        decode(message.content) for message in grid.traffic[::2] if message.metadata.message_type != "query.describe"
    ]
    to_one = [(envelope["exchange"], *payload.bundles) for payload, envelope in sent if envelope["site"] == "site-1"]
    assert to_one == [("moments", "describer"), ("moments",), ("moments",)]


def test_a_class_below_the_minimum_count_leaves_no_trace(config, tmp_path, capsys):
    for name in ("plain", "more"):
        support.write_folders(tmp_path / name, ["red", "green"], train=5)
    support.write_folders(tmp_path / "more", ["blue"], train=4)
    grids = {name: Recording() for name in ("plain", "more")}

    for name, grid in grids.items():
        overrides = [f"data.path={tmp_path / name}", "federation.sites=1", "tasks.count=1"]
        support.train(config, tmp_path / f"run-{name}", *CLOSED, *overrides, grid=grid)

    plain, more = (decode(grid.traffic[-1].content)[0].bundles[ANSWER].tensors() for grid in grids.values())
    assert more["counts"].tolist() == [0, 5, 5] and not more["sums"][0].any()
    torch.testing.assert_close(more["second"], plain["second"])
    assert "'blue' for method.minimum_count=5, so the model never predicts them" in capsys.readouterr().err
    assert load_model(tmp_path / "run-more").predict(support.pictures("blue", 1))[0][0] != "blue"
    with pytest.raises(InputError, match="minimum_count"):
        support.train(config, tmp_path / "none", *CLOSED, "method.minimum_count=99")


@pytest.mark.parametrize("precision", support.PRECISIONS)
def test_any_method_can_have_the_head_and_trains_as_it_did_without(config, tmp_path, precision):
    brief = ("method.name=finetune", f"training.precision={precision}", "training.rounds=1", "training.epochs=1")
    plain = support.train(config, tmp_path / "plain", *brief)
    solved = support.train(config, tmp_path / "solved", *brief, "method.head=gaussian")

    assert solved["final_accuracy"] > plain["final_accuracy"]
    assert (
        len({json.loads((tmp_path / run / "checkpoint.json").read_text())["model"] for run in ("plain", "solved")}) == 1
    )


@pytest.fixture
def pretrained(tmp_path):
    """Settings for one of timm's own miniature networks, with weights in a file."""
    torch.manual_seed(0)
    save_file(timm.create_model("test_resnet").state_dict(), tmp_path / "weights.safetensors")
    return ["model.name=timm/test_resnet", f"model.weights={tmp_path}/weights.safetensors", "model.input_size=32"]


@pytest.mark.parametrize("frozen", [True, False])
def test_a_pretrained_backbone_is_frozen_or_fine_tuned(config, tmp_path, pretrained, frozen):
    support.train(config, tmp_path / "run", *pretrained, f"model.frozen={frozen}", "tasks.count=2", "training.rounds=1")

    before, after = load((tmp_path / "weights.safetensors").read_bytes()), load(support.weights(tmp_path / "run"))
    same = [
        torch.equal(before[name], after[f"backbone.network.{name}"]) for name in before if not name.startswith("fc")
    ]
    assert all(same) if frozen else not any(same)


@pytest.mark.parametrize("method", ["closed-form", "can-plus"])
def test_deployed_sites_get_the_weights_and_the_model_extends_predicts_and_exports(
    config, tmp_path, pretrained, method
):
    overrides = [f"method.name={method}", "data.source=folders", "data.path=null", "tasks.classes=[[red,green]]"]
    overrides += pretrained if method == "closed-form" else []
    support.train(config, tmp_path / "run", *overrides, "method.minimum_count=1", grid=Hosts(tmp_path))
    (tmp_path / "weights.safetensors").unlink()
    results = support.extend(tmp_path / "run", "tasks.classes=[[blue,pink]]", grid=Hosts(tmp_path))

    predictor = load_model(tmp_path / "run")
    images = np.concatenate([support.pictures(name, 1, seed=9) for name in predictor.classes])
    export_onnx(predictor, tmp_path / "model.onnx")
    (exported,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": images})

    assert [name for name, _ in predictor.predict(images)] == ["red", "green", "blue", "pink"]
    assert exported.argmax(1).tolist() == [0, 1, 2, 3]
    assert results["final_accuracy"] == 100


def test_a_run_says_why_sites_with_few_images_give_no_accuracy(config, tmp_path, capsys):
    """A site has 8 images of each class, and holds out a tenth."""
    overrides = ["method.name=closed-form", "data.source=folders", "data.path=null", "tasks.classes=[[red,green]]"]

    results = support.train(config, tmp_path / "run", *overrides, grid=Hosts(tmp_path))

    assert results["final_accuracy"] is None
    assert "fewer held-out images than method.minimum_count" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["model.name=timm/resnet18.a1_in1"], "nearest is 'resnet18.a1_in1k'"),
        (["model.name=timm/resnet18", "model.weights=weights.pth"], "must be a .safetensors"),
        (["model.name=timm/resnet18", "model.weights=/no/such.safetensors"], "/no/such.safetensors does not hold"),
        (
            ["model.name=resnet50"],
            "resnet7, resnet18, resnet18-imagenet, acgan, FILE.py:FUNCTION, hf/ORG/NAME or timm/NAME, not 'resnet50'",
        ),
    ],
)
def test_a_wrong_backbone_is_named(config, tmp_path, overrides, message):
    with pytest.raises(InputError, match=message):
        support.train(config, tmp_path, *overrides)


def test_the_share_that_the_minimum_count_leaves_out_is_said_with_the_remedy(config, tmp_path, capsys):
    for site, few in [("north", 2), ("south", 3)]:
        support.write_class(tmp_path / "sites" / site / "train/red", support.pictures("red", 10, seed=few))
        support.write_class(tmp_path / "sites" / site / "train/blue", support.pictures("blue", few, seed=few))
    overrides = [f"data.path={tmp_path}/sites", "data.site_folders=true", "tasks.count=1", "method.name=closed-form"]

    results = support.train(config, tmp_path / "run", *overrides)

    assert results["left_out"] == {"images": 25, "left_out": 5}
    assert "leaves out 5 of 25 images (20%)" in (said := capsys.readouterr().err) and "minimum_count=2" in said


def test_the_images_that_a_method_keeps_do_not_enter_the_gaussian_head_again(config, tmp_path):
    settings = ("method.name=cache", "method.head=gaussian", "method.minimum_count=1", "training.rounds=1")

    support.train(config, tmp_path, *settings, "tasks.count=2")

    assert RunDirectory.open(tmp_path).bundles()["gaussians"].tensors()["counts"].tolist() == [30] * 6
