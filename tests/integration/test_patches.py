"""Patch filters, in whole runs."""

import numpy as np
import onnxruntime
import pytest

from can_flower import load_model
from can_flower.errors import InputError
from can_flower.messages import decode, under
from can_flower.models.export import export_onnx
from can_flower.storage.model_file import read_model
from strategies.heads import patch_filters
from tests import support
from tests.support.grids import Hosts, Killed, Recording
from tests.support.leaks import leaks_in

PATCHES = ("method.name=closed-form", "model.name=patches-small")
TWO_TASKS = "tasks.classes=[[red,green],[blue,pink]]"

pytestmark = pytest.mark.xdist_group("patches")


def filters_of(run):
    return {
        name: each for name, each in read_model(run / "model.safetensors")[1].items() if name.startswith("backbone.")
    }


@pytest.fixture(scope="module")
def whole(config, tmp_path_factory):
    run, grid = tmp_path_factory.mktemp("patches") / "run", Recording()
    support.train(config, run, *PATCHES, TWO_TASKS, grid=grid)
    return run, grid.traffic


def test_five_sites_fit_the_filters_of_the_pooled_images(config, tmp_path, monkeypatch):
    def fitted(name, *overrides):
        common = ("tasks.classes=[[red,green]]", "method.minimum_count=1", "training.precision=bfloat16")
        support.train(config, tmp_path / name, *PATCHES, *common, *overrides)
        return filters_of(tmp_path / name)

    def gaps(first, second):
        return {name: ((first[name] - second[name]).norm() / first[name].norm()).item() for name in first}

    pooled, five = fitted("pooled", "federation.sites=1"), fitted("five", "federation.sites=5")
    monkeypatch.setattr(patch_filters, "PASSES", 0)
    unmoved = fitted("unmoved", "federation.sites=1")

    assert len(pooled) == 6 and max(gaps(pooled, five).values()) < 1e-2
    assert min(gaps(pooled, unmoved).values()) > 0.2


def test_the_filters_come_from_the_first_task_and_no_image_travels(whole):
    run, traffic = whole
    envelopes = [decode(message.content)[1] for message in traffic[::2]]

    assert {each["exchange"] for each in envelopes if len(each["history"]) == 2} == {"", "moments"}
    assert all(each.equal(filters_of(run / "tasks" / "1")[name]) for name, each in filters_of(run).items())
    assert support.results(run)["final_accuracy"] == 100
    assert not leaks_in(traffic)


def test_a_run_killed_while_it_fits_and_again_after_resumes_to_the_same_bits(config, whole, tmp_path):
    class Dying(Recording):
        def __init__(self, exchange):
            super().__init__()
            self.exchange = exchange

        def deliver(self, message):
            if decode(message.content)[1]["exchange"] == self.exchange:
                raise Killed
            return super().deliver(message)

    with pytest.raises(Killed):
        support.train(config, tmp_path, *PATCHES, TWO_TASKS, grid=Dying("patch_clusters"))
    with pytest.raises(Killed):
        support.resume(tmp_path, grid=Dying("moments"))
    support.resume(tmp_path, grid=Dying("patch_spread"))

    assert support.weights(tmp_path) == support.weights(whole[0])


def test_deployed_sites_with_large_images_extend_predict_and_export(config, tmp_path):
    overrides = ["data.source=folders", "data.path=null", "data.image_size=70", "training.precision=bfloat16"]
    run, sites = tmp_path / "run", ["north", "south"]
    overrides += ["tasks.classes=[[red,green]]", "federation.sites=2", "method.mirror=true"]
    support.train(config, run, *PATCHES, *overrides, grid=Hosts(tmp_path, sites))
    support.extend(run, "tasks.classes=[[blue,pink]]", grid=Hosts(tmp_path, sites))

    predictor = load_model(run)
    images = np.concatenate([support.pictures(name, 1, seed=9) for name in predictor.classes])
    export_onnx(predictor, tmp_path / "model.onnx")
    (exported,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": images})

    assert [name for name, _ in predictor.predict(images)] == ["red", "green", "blue", "pink"]
    assert exported.argmax(1).tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("override", "error", "message"),
    [
        ("method.name=lwf", InputError, "Set method.name=closed-form"),
        ("model.hidden_layers=1", InputError, "model.hidden_layers"),
        ("method.minimum_count=99", InputError, "method.minimum_count"),
    ],
)
def test_what_patches_cannot_do_is_named(config, tmp_path, override, error, message):
    with pytest.raises(error, match=message):
        support.train(config, tmp_path, *(PATCHES[1:] if "method.name" in override else PATCHES), override)


def test_patches_beside_a_trained_network_stay_fixed_while_it_drifts(config, whole, tmp_path):
    beside = ("method.name=finetune", "method.head=gaussian", "method.patches=true", "training.rounds=1")
    support.train(config, tmp_path, *beside, "tasks.classes=[[red,green]]")
    with pytest.raises(InputError, match=r"cannot change method\.patches"):
        support.extend(tmp_path, "tasks.classes=[[blue,pink]]", "method.patches=false")
    results = support.extend(tmp_path, "tasks.classes=[[blue,pink]]")

    patches, alone = under("backbone.patches.", filters_of(tmp_path)), under("backbone.backbone.", filters_of(whole[0]))
    assert len(patches) == 6 and all(each.equal(alone[name]) for name, each in patches.items())
    assert load_model(tmp_path).model.width == 128 + 2048 and results["final_accuracy"] == 100
