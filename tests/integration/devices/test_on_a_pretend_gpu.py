"""Backbones, sums and commands on the pretend GPU. The contract test puts every method on it."""

from itertools import chain

import numpy as np
import pytest
import torch

from can_flower import load_model
from can_flower.config import Augmentation, TrainingSettings
from can_flower.messages import decode
from can_flower.models.backbones import Backbone
from can_flower.training.compute import Compute
from can_flower.training.loop import outputs
from can_flower.training.transfers import move
from client_app.learners.methods.glfc import herd
from client_app.site import process_cache
from server_app.runtimes.in_process import InProcessGrid
from tests import support
from tests.support import bench, stand_ins
from tests.support.pretend_gpu import pretend_gpus

SMALL = ("tasks.classes=[[red,green],[blue,pink]]", "training.rounds=1", "training.epochs=1")
CLOSED, TRAINED = "method.name=closed-form", ("method.name=lwf", "method.head=gaussian", "training.lr=0.001")
OWN = """\
from torch import nn

def build():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.AdaptiveAvgPool2d(1), nn.Flatten())
"""
slow = pytest.mark.slow
RUNS = [
    pytest.param([CLOSED, "model.name=patches-small", "training.precision=bfloat16"], id="patches"),
    pytest.param([CLOSED, "model.name=hf/tiny/dinov2", "training.precision=bfloat16"], id="transformers"),
    pytest.param([CLOSED, "method.random_features=1100", "method.keep_shares=true"], id="wide sums", marks=slow),
    pytest.param([*TRAINED, "model.name=HERE/own.py:build", "data.resident_megabytes=0"], id="own, not resident"),
    pytest.param([*TRAINED, "model.name=timm/test_resnet", "model.weights=HERE"], id="timm", marks=slow),
    pytest.param([*TRAINED, "model.name=hf/tiny/resnet", "model.frozen=true"], id="frozen", marks=slow),
    pytest.param([*TRAINED, "method.patches=true", "method.descriptor=stages"], id="drift of patches", marks=slow),
    pytest.param(["method.name=can-plus", "model.name=resnet18", "training.fused=false"], id="resnet18", marks=slow),
    pytest.param([*TRAINED, "model.name=resnet7", "training.muon_lr=0.01"], id="Muon", marks=slow),
    pytest.param([CLOSED, "privacy.epsilon=100"], id="private", marks=slow),
    pytest.param([*TRAINED, "federation.secure_sums=true", "federation.sites=3"], id="masked", marks=slow),
]


@pytest.mark.parametrize("overrides", RUNS)
def test_a_run_learns_and_its_model_predicts_there(config, tmp_path, monkeypatch, overrides):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("can_flower.privacy.noise.discrete_gaussian", support.no_noise)
    given = {"federation.sites": 2} | dict(each.replace("HERE", str(tmp_path)).split("=") for each in overrides)
    overrides, name = [f"{key}={value}" for key, value in given.items()], given.get("model.name", "")
    (tmp_path / "own.py").write_text(OWN)
    if name.startswith("hf/"):
        stand_ins.image_model(tmp_path / "cache", name.rpartition("/")[2])
    if name.startswith("timm/"):
        import timm
        from safetensors.torch import save_file

        torch.manual_seed(0)
        save_file(timm.create_model("test_resnet").state_dict(), tmp_path / "model.safetensors")
    pictures = np.concatenate([support.pictures(colour, 1, seed=9) for colour in ("red", "green", "blue", "pink")])
    backbone = name if ".py:" in name else None

    with pretend_gpus(2) as gpus:
        results = support.train(config, tmp_path / "run", *SMALL, *overrides, "training.device=cuda:1")
        there = load_model(tmp_path / "run", device="cuda:1", backbone=backbone).predict(pictures)

    assert gpus.launches and results["final_accuracy"] > 50  # Guessing gets 25.
    assert there == load_model(tmp_path / "run", backbone=backbone).predict(pictures)


@pytest.mark.parametrize("method", ["can", "glfc"])
def test_the_waits_of_a_round_do_not_grow_with_its_steps(method):
    def waits(epochs):
        with pretend_gpus() as gpus:
            training = {"training.device": "cuda", "training.threads": 1, "training.epochs": epochs}
            settings = bench.settings_of(method, **training)
            learner = bench.placed(bench.learner_of(method, bundles=bundles, state=memory), settings)
            before = len(gpus.waits)
            learner.train()
        return gpus.waits[before:]

    old = bench.images_of([0, 1] * 4)
    bundles, memory = {"buffer": old.pack()}, {"memory/pixels": old.pixels, "memory/labels": old.labels}

    assert waits(1) == waits(6) == ["_local_scalar_dense", "synchronize"]  # The loss, and the weights.


def test_a_model_moves_in_one_copy_for_each_type():
    model = bench.model_of(bench.settings_of("finetune"), 2)
    weights = model.pack()
    with pretend_gpus() as gpus:
        Compute.choose(TrainingSettings(device="cuda")).place(model).load(weights.tensors())
        assert gpus.copies == {"up": 4} and not gpus.waits  # Floats and BatchNorm's step counts, twice.

        assert model.pack() == weights

    assert gpus.copies["down"] == 2 and len(gpus.waits) == 1


def test_sites_in_one_process_share_one_copy_of_the_global_weights(config, tmp_path):
    copies = []

    class Counting(InProcessGrid):
        def deliver(self, message):
            before, reply = gpus.copies["up"], super().deliver(message)
            if decode(message.content)[1]["round"] == 2:
                copies.append(gpus.copies["up"] - before)
            return reply

    run = ("method.name=finetune", "tasks.count=2", "training.epochs=1", "training.autotune=false")
    support.train(config, tmp_path / "cpu", *run)
    with pretend_gpus() as gpus:
        support.train(config, tmp_path / "gpu", *run, "training.device=cuda", grid=Counting())
    process_cache.clear()

    assert copies[0] - 2 == copies[1] == copies[2]  # Floats, and BatchNorm's step counts.
    assert support.weights(tmp_path / "gpu") == support.weights(tmp_path / "cpu")


def test_herding_waits_once():
    features = torch.randn(20, 4, generator=torch.Generator().manual_seed(0))
    with pretend_gpus() as gpus:
        chosen = herd(move(features, torch.device("cuda")), 10)

    assert len(set(chosen)) == 10 and len(gpus.waits) == 1


def numbered(count, compute):
    """Each image's pixels and label are its number."""
    return support.image_set(torch.arange(count).byte().view(-1, 1, 1, 1).repeat(1, 8, 8, 3), range(count), compute)


@pytest.mark.parametrize(
    ("count", "autotune", "lengths"),
    [(3, True, [16]), (49, True, [48, 16]), (68, True, [48, 32]), (81, True, [48, 48]), (68, False, [48, 20])],
)
def test_an_epochs_last_batch_is_filled_to_a_power_of_two_or_the_batch_size(count, autotune, lengths):
    with pretend_gpus():
        images = numbered(count, Compute.choose(TrainingSettings(device="cuda", autotune=autotune)))
        labels = [batch.labels.tolist() for batch in images.epoch(48, Augmentation(), torch.Generator("cuda"))]

    assert list(map(len, labels)) == lengths and sorted([*chain(*labels)][:count]) == list(range(count))


def test_inference_has_few_shapes_and_the_same_outputs():
    model = bench.model_of(bench.settings_of("finetune"), 2)
    expected = outputs(model, numbered(70, support.CPU))
    with pretend_gpus() as gpus:
        compute = Compute.choose(TrainingSettings(device="cuda", batch_size=6))
        for count in (1, 16, 17, 33, 48, 49, 70):
            got = outputs(compute.place(model), numbered(count, compute)).cpu()
            torch.testing.assert_close(got, expected[:count])

    assert gpus.shapes == {16, 32, 48}  # At most eight times the batch size.


@pytest.mark.parametrize(("device", "lengths"), [("cpu", [32, 8]), ("cuda", [8] * 5)])
def test_inference_batches_follow_the_size_that_the_network_scales_images_to(device, lengths):
    """A side of 512 has 2¹⁸ pixels, of 2²³ at once on a CPU and 2²¹ on a GPU."""
    seen = []

    class Enlarging(Backbone):
        size = 512

        def forward(self, images):
            seen.append(len(images))
            return images.mean((2, 3))

    with pretend_gpus():
        outputs(torch.nn.Sequential(Enlarging()), numbered(40, Compute.choose(TrainingSettings(device=device))))

    assert seen == lengths


def test_a_run_makes_its_gpu_the_current_one_and_puts_the_callers_back(config, tmp_path, capsys):
    with pretend_gpus(2) as gpus:
        support.train(config, tmp_path, "method.name=closed-form", "tasks.count=1", "training.device=cuda:1")
        assert gpus.current == 0
        Compute.choose(TrainingSettings(device="cuda:1", threads=1, precision="float32")).activate()
        assert gpus.current == 1

    said = capsys.readouterr().err
    assert "The server works on cuda:1 (" in said and "Each simulated site works on cuda:1 (" in said
