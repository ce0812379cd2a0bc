"""Networks from transformers and timm, against what those libraries and Pillow compute."""

import json
import re
import shutil
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from can_flower import load_model
from can_flower.errors import InputError
from can_flower.models.classifier import Classifier, freeze, with_published
from can_flower.models.export import export_onnx
from can_flower.storage.model_file import model_bytes, read_model
from server_app.settings.reading import changes, load_settings
from server_app.training import actions
from tests import support
from tests.support import stand_ins
from tests.support.grids import Hosts

CLOSED = ("method.name=closed-form", "method.minimum_count=1", "federation.sites=1")
PIXELS = np.random.default_rng(0).integers(256, size=(2, 8, 8, 3), dtype=np.uint8)


def scaled(size, resampling, mean, deviation):
    """``PIXELS`` as a network's input, by Pillow, in floating point."""
    planes = [
        [np.array(Image.fromarray(plane).resize((size, size), resampling)) for plane in image]
        for image in PIXELS.transpose(0, 3, 1, 2).astype(np.float32) / 255
    ]
    return (torch.tensor(np.array(planes)) - torch.tensor(mean).view(3, 1, 1)) / torch.tensor(deviation).view(3, 1, 1)


def initial(config, *overrides):
    return Classifier.initial(with_published(load_settings(str(config), overrides))).backbone.network


def features(run):
    predictor = load_model(run)
    return predictor.model.backbone((torch.from_numpy(PIXELS) * predictor.scale + predictor.offset).permute(0, 3, 1, 2))


def rewrite_description(run, change):
    description, weights = read_model(run / "model.safetensors")
    published = description["model"]["published"]
    published["configuration"] = json.dumps(json.loads(published["configuration"]) | change)
    (run / "model.safetensors").write_bytes(model_bytes(description, weights))


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return tmp_path / "cache"


@pytest.mark.parametrize(("kind", "size"), [("dinov2", None), ("vit", 24), ("resnet", None)])
def test_the_features_are_what_the_authors_classifier_reads(config, tmp_path, cache, kind, size):
    from transformers import AutoModel

    theirs = AutoModel.from_pretrained(stand_ins.image_model(cache, kind))
    overrides = [f"model.name=hf/tiny/{kind}", f"model.input_size={size or 'null'}", "tasks.count=1"]
    support.train(config, tmp_path / "run", *CLOSED, *overrides)

    images = scaled(size or 16, Image.BICUBIC, [0.2, 0.5, 0.7], [0.5, 0.3, 0.1])
    last = theirs(images, **({"interpolate_pos_encoding": True} if size else {})).last_hidden_state
    expected = last.mean((2, 3)) if kind == "resnet" else last[:, 0]
    torch.testing.assert_close(features(tmp_path / "run"), expected, atol=1e-4, rtol=1e-4)


def by_hand(pooled, layers, leading):
    """The descriptor of three layers of 4 × 4 tokens, of which the middle four count ten times."""
    layers = [(each - each.mean(2, True)) / (each.var(2, correction=0, keepdim=True) + 1e-5).sqrt() for each in layers]
    grids = [each[:, leading:].unflatten(1, (4, 4)) for each in layers]
    means = [(grid.sum((1, 2)) + 9 * grid[:, 1:3, 1:3].sum((1, 2))) / 52 for grid in grids]
    return pooled, torch.cat([*means, *(each[:, 0] for each in layers[:2] if leading)], dim=1)


def test_joined_networks_give_their_layers_and_export(config, tmp_path, cache):
    from transformers import Dinov2Model, SiglipVisionModel

    images, parts = scaled(16, Image.BICUBIC, [0.2, 0.5, 0.7], [0.5, 0.3, 0.1]), []
    for kind, network, leading in (("dinov2", Dinov2Model, 1), ("siglip", SiglipVisionModel, 0)):
        folder = shutil.copytree(stand_ins.image_model(cache, kind, depth=3), tmp_path / "weights" / kind)
        output = network.from_pretrained(folder)(images, output_hidden_states=True)
        parts.append(by_hand(output.pooler_output, output.hidden_states[1:], leading))
    shutil.rmtree(cache)
    overrides = ["model.name=hf/tiny/dinov2+hf/tiny/siglip", f"model.weights={tmp_path}/weights", "tasks.count=2"]
    overrides += ["method.descriptor=layers", "method.shrinkage=auto", "method.cosine=true", "data.calibration=0.3"]

    results = support.train(config, tmp_path / "run", *CLOSED, *overrides)

    pooled, lower = (torch.cat(each, dim=1) for each in zip(*parts, strict=True))
    torch.testing.assert_close(features(tmp_path / "run"), torch.cat([pooled, lower], dim=1), atol=1e-4, rtol=1e-4)
    predictor = load_model(tmp_path / "run")
    assert results["final_accuracy"] == 100 and predictor.model.head.centres.shape == (6, 32)
    export_onnx(predictor, tmp_path / "model.onnx", unknown=True)
    exported, novelty, _ = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": PIXELS})
    torch.testing.assert_close(torch.from_numpy(exported), predictor(torch.from_numpy(PIXELS)), atol=1e-3, rtol=1e-2)
    assert novelty.tolist() == pytest.approx(predictor.novelty(PIXELS), abs=1e-4)


def test_a_timm_transformer_gives_its_layers_too(config, tmp_path):
    theirs, seen = timm.create_model("test_vit", num_classes=0, img_size=64).eval(), []
    save_file(theirs.state_dict(), tmp_path / "model.safetensors")
    for block in theirs.blocks[1::2]:  # It has six.
        block.register_forward_hook(lambda _, __, tokens: seen.append(tokens))
    overrides = ["model.name=timm/test_vit", f"model.weights={tmp_path}", "model.input_size=64", "tasks.count=1"]

    support.train(config, tmp_path / "run", *CLOSED, *overrides, "method.descriptor=layers")

    pooled = theirs(scaled(64, Image.BICUBIC, theirs.pretrained_cfg["mean"], theirs.pretrained_cfg["std"]))
    expected = torch.cat(by_hand(pooled, seen, 1), dim=1)
    torch.testing.assert_close(features(tmp_path / "run"), expected, atol=1e-4, rtol=1e-4)


def test_weights_too_large_for_one_onnx_file_go_beside_it(reference, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 0)
    predictor = load_model(reference)

    files = export_onnx(predictor, tmp_path / "model.onnx")

    assert sorted(files) == sorted(tmp_path.iterdir()) == [tmp_path / "model.onnx", tmp_path / "model.onnx.data"]
    (exported,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": PIXELS})
    torch.testing.assert_close(torch.from_numpy(exported), predictor(torch.from_numpy(PIXELS)), atol=1e-5, rtol=1e-3)


def test_a_frozen_copy_follows_the_precision(config, cache):
    stand_ins.image_model(cache, "dinov2")
    model = Classifier.initial(load_settings(str(config), ["model.name=hf/tiny/dinov2"]))
    images = torch.randn(2, 3, 8, 8)

    exact, rounded = (freeze(model, replace(support.CPU, bfloat16=each)).backbone(images) for each in (False, True))

    assert exact.dtype == rounded.dtype == torch.float32
    assert 1e-4 < (rounded - exact).norm() / exact.norm() < 0.05  # bfloat16 has 8 bits: steps of 0.004.


def test_nothing_needs_the_hub_after_the_first_checkpoint(config, tmp_path, cache, monkeypatch):
    stand_ins.image_model(cache, "dinov2")
    overrides = ["method.name=finetune", "method.head=gaussian", "training.rounds=1", "model.name=hf/tiny/dinov2"]
    overrides += ["data.source=folders", "data.path=null", "tasks.classes=[[red],[green]]", "training.lr=0.001"]
    with support.interrupt(monkeypatch):
        support.train(config, tmp_path / "run", *overrides, grid=Hosts(tmp_path))
    shutil.rmtree(cache)

    support.resume(tmp_path / "run", grid=Hosts(tmp_path))
    support.extend(tmp_path / "run", "tasks.classes=[[blue]]", grid=Hosts(tmp_path))
    predictor = load_model(tmp_path / "run")
    images = np.concatenate([support.pictures(name, 1, seed=9) for name in ("red", "green", "blue")])
    assert [name for name, _ in predictor.predict(images)] == ["red", "green", "blue"]

    predictor.model.head.assign(torch.eye(16), torch.zeros(16))  # Unlike near-certain answers, these show each feature.
    export_onnx(predictor, tmp_path / "model.onnx")
    (exported,) = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"images": PIXELS})
    torch.testing.assert_close(torch.from_numpy(exported), predictor(torch.from_numpy(PIXELS)), atol=1e-5, rtol=1e-3)
    for key in ("model.interpolation=bilinear", "model.published.size=32"):
        with pytest.raises(InputError, match=f"extend cannot change {key.partition('=')[0]}"):
            support.extend(tmp_path / "run", key)


@pytest.mark.parametrize("form", ["link", "blob", "shared blob", "snapshot", "copy", "prefixed"])
def test_the_weights_may_lie_in_any_download_cache(config, tmp_path, cache, form, capsys):
    snapshot = stand_ins.image_model(tmp_path / "elsewhere", "dinov2")
    link, copy = snapshot / "model.safetensors", shutil.copytree(snapshot, tmp_path / "copy") / "model.safetensors"
    blob, stored = link.resolve(), load_file(copy)
    if form == "shared blob":
        (tmp_path / "elsewhere/blobs/3f").mkdir(parents=True)
        blob.symlink_to(blob.rename(tmp_path / "elsewhere/blobs/3f/3f49326e"))
    save_file({f"module.{name}": each for name, each in stored.items()}, copy.with_name("tuned"))
    given = {"blob": blob, "snapshot": snapshot, "copy": copy, "prefixed": copy.with_name("tuned")}.get(form, link)

    network = initial(config, "model.name=hf/tiny/dinov2", f"model.weights={given}")

    assert network.embeddings.cls_token.equal(stored["dinov2.embeddings.cls_token"])
    assert re.search(r"them: \S*classifier.bias, \S*classifier.weight.\n", capsys.readouterr().err)


@pytest.mark.parametrize("prefix", ["", "module.backbone."])
def test_a_timm_file_may_have_a_prefix_and_a_head_of_its_own(config, tmp_path, prefix, capsys):
    theirs = timm.create_model("test_resnet", num_classes=7).state_dict()
    save_file({prefix + name: each for name, each in theirs.items()}, tmp_path / "model.safetensors")

    network = initial(config, "model.name=timm/test_resnet", f"model.weights={tmp_path}")

    assert all(each.equal(theirs[name]) for name, each in network.state_dict().items())
    assert f"them: {prefix}fc.bias, {prefix}fc.weight.\n" in capsys.readouterr().err


def test_a_stored_configuration_names_no_code(config, tmp_path, cache):
    stand_ins.image_model(cache, "dinov2")
    run = tmp_path / "run"
    support.train(config, run, *CLOSED, "model.name=hf/tiny/dinov2", "tasks.count=1")
    before = features(run)

    rewrite_description(run, {"attn_implementation": "someone/kernel", "auto_map": {"AutoModel": "theirs.Model"}})
    assert features(run).equal(before)
    rewrite_description(run, {"num_hidden_layers": 2, "transformers_version": "5.0.1"})
    with pytest.raises(InputError, match=r"does not fit .* Install transformers 5\.0\.1"):
        load_model(run)
    rewrite_description(run, {"model_type": "timm_wrapper"})
    with pytest.raises(InputError, match="'timm_wrapper', not one of"):
        load_model(run)


def test_a_sweep_knows_its_run_again_despite_the_record(config, cache):
    stand_ins.image_model(cache, "resnet")
    asked = load_settings(str(config), ["model.name=hf/tiny/resnet"])
    assert changes(with_published(asked), asked) == []


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("model.name=hf/tiny", "hf/ORG/NAME"),
        ("model.name=hf/tiny/absent", "cannot fetch config.json of tiny/absent"),
        ("model.name=hf/tiny/vit model.weights=HERE/other.safetensors", "other.safetensors does not hold .* missing"),
        ("model.name=hf/tiny/vit model.weights=HERE/pickled", "pickled does not hold .* pickles are not read"),
        ("model.name=hf/tiny/vit method.head=gaussian method.descriptor=stages", "method.descriptor=features"),
        ("method.head=gaussian method.descriptor=layers", "for a pretrained transformer"),
        ("model.name=hf/tiny/resnet method.head=gaussian method.descriptor=layers", "no layers of tokens"),
        ("model.name=hf/tiny/vit+cnn", "hf/ORG/NAME"),
        ("model.name=timm/test_resnet model.weights=HERE/other.safetensors", "it lacks conv1"),
        ("model.interpolation=bicubic", "not for the built-in 'cnn'"),
        ("model.published.size=8 model.published.mean=[0,0,0] model.published.std=[1,1,1]", "Leave it out"),
    ],
)
def test_what_cannot_work_is_refused_before_a_run_begins(config, tmp_path, cache, overrides, message):
    for kind in ("vit", "resnet"):
        stand_ins.image_model(cache, kind)
    save_file({"other": torch.ones(1)}, tmp_path / "other.safetensors")
    torch.save({"other": torch.ones(1)}, tmp_path / "pickled")

    with pytest.raises(InputError, match=message):
        support.train(config, tmp_path / "run", *overrides.replace("HERE", str(tmp_path)).split())
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("recorded", "choice", "resampling"),
    [(True, "null", Image.BICUBIC), (True, "bilinear", Image.BILINEAR), (False, "null", Image.BILINEAR)],
)
def test_a_timm_network_has_its_own_interpolation_and_an_older_run_keeps_bilinear(
    config, tmp_path, monkeypatch, recorded, choice, resampling
):
    theirs = timm.create_model("test_convnext", num_classes=0).eval()
    save_file(theirs.state_dict(), tmp_path / "3f49326e")
    overrides = ["model.name=timm/test_convnext", f"model.weights={tmp_path}/3f49326e", "model.input_size=32"]
    overrides += [f"model.interpolation={choice}", "method.descriptor=features", "tasks.classes=[[red]]"]
    with monkeypatch.context() as patch:
        if not recorded:
            patch.setattr(actions, "with_published", lambda settings: settings)
        support.train(config, tmp_path / "run", *CLOSED, *overrides)
    if not recorded:  # The keys of release 0.1.
        manifest = json.loads((tmp_path / "run/manifest.json").read_text())
        for key in ("interpolation", "published"):
            del manifest["stages"][0]["settings"]["model"][key]
        manifest.pop("checksum", None)
        (tmp_path / "run/manifest.json").write_text(json.dumps(manifest))
    support.extend(tmp_path / "run", "tasks.classes=[[blue]]")

    expected = theirs(scaled(32, resampling, theirs.pretrained_cfg["mean"], theirs.pretrained_cfg["std"]))
    torch.testing.assert_close(features(tmp_path / "run"), expected, atol=1e-5, rtol=1e-4)
