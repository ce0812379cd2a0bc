"""``model.name=FILE.py:FUNCTION``, and that no stored run or model imports it unasked."""

import sys

import onnxruntime
import pytest
import torch
from PIL import Image
from safetensors.torch import load, save_file

from can_flower import load_model
from can_flower.errors import InputError
from can_flower.imports import FILE_PREFIX
from can_flower.messages import prefixed
from tests import support
from tests.integration.test_commands import call
from tests.support.grids import Hosts

SOURCE = """\
from pathlib import Path
from torch import nn

Path(__file__).with_suffix(".imported").touch()

class Network(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer, self.unused = nn.Conv2d(3, width, 3, stride=2), nn.PReLU()

    def stage_maps(self, images):
        return [self.layer(images)]

    def forward(self, images):
        return self.layer(images).relu().view(len(images), -1)

def build():
    return Network(4)

def wider():
    return Network(5)

def sized(image_size):
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * image_size**2, 7).requires_grad_(False))

def maps():
    return nn.Conv2d(3, 4, 3)

def nothing():
    pass

def broken():
    return 1 / 0

def whole_numbers():
    network = nn.Flatten()
    network.register_forward_hook(lambda module, images, features: features.long())
    return network

def twice():
    return nn.Sequential(layer := nn.Conv2d(3, 3, 1), layer, nn.Flatten())
"""
QUICK = ("method.name=finetune", "training.rounds=1", "federation.sites=1")


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "moved").mkdir()
    for file in ("net.py", "moved/net.py"):
        (tmp_path / file).write_text(SOURCE)


def forget_imports(tmp_path, monkeypatch):
    for name in [name for name in sys.modules if name.startswith(FILE_PREFIX)]:
        monkeypatch.delitem(sys.modules, name)
    (tmp_path / "net.imported").unlink(missing_ok=True)


def test_a_run_goes_on_and_a_model_opens_only_with_code_that_the_caller_names(config, tmp_path, monkeypatch, capsys):
    run, overrides = tmp_path / "run", [*QUICK, "model.name=net.py:build", "tasks.classes=[[red,green],[blue]]"]
    support.train(config, tmp_path / "whole", *overrides)
    with support.interrupt(monkeypatch):
        support.train(config, run, *overrides)
    forget_imports(tmp_path, monkeypatch)
    pink = support.pictures("pink", 1, seed=9)
    Image.fromarray(pink[0]).save("pink.png")

    for arguments, advice in [
        ("resume run", f"add: model.name={tmp_path}/net.py:build"),
        ("extend whole tasks.classes=[[pink]]", f"add: model.name={tmp_path}/net.py:build"),
        ("predict run pink.png", "--backbone FILE.py:FUNCTION"),
        ("export run --onnx model.onnx", "--backbone FILE.py:FUNCTION"),
        ("resume run model.name=moved/net.py:wider", "does not fit the run's weights, first at layer.bias"),
        ("predict run pink.png --backbone moved/net.py:wider", "does not fit the run's weights"),
    ]:
        code, _, errors = call(capsys, *arguments.split())
        assert code == 2 and advice in errors
    with pytest.raises(InputError, match=r"net\.py:build, which runs only if you name it"):
        load_model(run)
    for arguments in ("report run whole", "resume whole"):  # These need no network.
        assert call(capsys, *arguments.split())[0] == 0

    support.resume(run, "model.name=moved/net.py:build")
    assert support.weights(run) == support.weights(tmp_path / "whole")
    support.extend(run, "model.name=moved/net.py:build", "tasks.classes=[[pink]]", "method.cross_entropy=all")
    assert "pink.png,pink," in call(capsys, "predict", run, "pink.png", "--backbone", "moved/net.py:build")[1]
    call(capsys, "export", run, "--onnx", "model.onnx", "--backbone", "moved/net.py:build")
    assert onnxruntime.InferenceSession("model.onnx").run(None, {"images": pink})[0].argmax() == 3
    assert not (tmp_path / "net.imported").exists()
    assert bytes(tmp_path) not in support.weights(run)


def test_a_deployed_site_imports_only_the_file_that_its_operator_names(config, tmp_path, monkeypatch, capsys):
    hosts = Hosts(tmp_path, ["north"])
    overrides = [*QUICK, "model.name=net.py:build", "data.source=folders", "data.path=null", "tasks.count=1"]

    def deliver(message):
        forget_imports(tmp_path, monkeypatch)  # The server shares this process, and has imported its file.
        reply = Hosts.deliver(hosts, message)
        assert not (tmp_path / "net.imported").exists()
        return reply

    hosts.deliver = deliver
    for named, message in [
        ({}, "the run's backbone is code, net.py:build, which runs at a site only if its --node-config"),
        ({"backbone": "moved/net.py:build"}, "node-config.backbone: moved/net.py must be an absolute path"),
        ({"backbone": f"{tmp_path}/moved/net.py"}, "must be FILE.py:FUNCTION"),
        ({"backbone": f"{tmp_path}/absent.py:build"}, "there is no file"),
    ]:
        hosts.nodes[2] |= named
        with pytest.raises(InputError, match="north: "):
            support.train(config, tmp_path / "run", *overrides, grid=hosts)
        assert message in capsys.readouterr().err

    hosts.nodes[2]["backbone"] = f"{tmp_path}/moved/net.py:build"
    results = support.train(
        config, tmp_path / "run", *overrides, "method.head=gaussian", "data.holdout=0.25", grid=hosts
    )
    assert results["final_accuracy"] == 100 and (tmp_path / "moved/net.imported").exists()


def test_it_gets_its_size_and_its_weights_and_what_it_freezes_stays(config, tmp_path):
    weights = {"1.weight": torch.randn(7, 3 * 16 * 16), "1.bias": torch.ones(7)}
    head = {"head.1.weight": torch.ones(2, 7), "head.1.bias": torch.ones(2)}  # The same names, in other shapes.
    save_file(prefixed("body.", weights) | head, "start.safetensors")
    overrides = ["model.name=net.py:sized", "model.input_size=16", "model.weights=start.safetensors"]
    support.train(config, tmp_path / "run", *QUICK, *overrides, "tasks.count=1")

    torch.testing.assert_close(
        load(support.weights(tmp_path / "run"))["backbone.network.1.weight"], weights["1.weight"]
    )


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["layer.bias"], "it lacks layer.weight"),
        (["student.layer.bias", "teacher.layer.bias"], "twice, under 'student.' and 'teacher.'"),
        (["layer.bias", "layer.weight"], "size mismatch for layer.weight"),
    ],
)
def test_weights_that_do_not_fill_it_are_refused(config, tmp_path, names, message):
    save_file({name: torch.ones(4) for name in names}, "start.safetensors")

    with pytest.raises(InputError, match=message):
        support.train(config, tmp_path / "run", "model.name=net.py:build", "model.weights=start.safetensors")


@pytest.mark.parametrize("method", ["lwf", "ewc", "fedweit"])
def test_methods_may_copy_it_differentiate_it_and_load_a_part_of_it(config, tmp_path, method):
    """Guessing tells the three classes of both tasks apart once in 3⁶ = 729 times."""
    training = "training={precision: bfloat16, rounds: 1, epochs: 8, momentum: 0.5}"
    overrides = ["model.name=net.py:build", "federation.sites=1", "tasks.count=2", training]

    support.train(config, tmp_path / "run", f"method.name={method}", *overrides)
    support.train(config, tmp_path / "plain", "method.name=finetune", *overrides)

    assert support.hits_within_tasks(tmp_path / "run", 1, "net.py:build") == dict.fromkeys(support.COLOURS, 1)
    own, plain = (load(support.weights(tmp_path / name)) for name in ("run", "plain"))
    layers = [weights for name, weights in own.items() if name.endswith("network.layer.weight")]
    assert layers and not any(weights.equal(plain["backbone.network.layer.weight"]) for weights in layers)


def test_it_may_show_stages(config, tmp_path):
    overrides = ["model.name=net.py:build", "method.head=gaussian", "method.descriptor=stages", "tasks.count=1"]
    support.train(config, tmp_path / "run", *QUICK, *overrides)

    # Three regions of one stage with four channels.
    assert load_model(tmp_path / "run", backbone="net.py:build").model.head.weight.shape == (6, 12)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent.py:build", "absent.py"),
        ("net.py:absent", "no attribute 'absent'"),
        ("net.py", "FILE.py:FUNCTION"),
        ("net.py:maps", r"2 × features, not \(2, 4, 6, 6\)"),
        ("net.py:nothing", "must return a torch.nn.Module"),
        ("net.py:broken", r"ZeroDivisionError at \S*net.py:33"),
        ("net.py:whole_numbers", "must be torch.float32, not torch.int64"),
        ("net.py:twice", "share memory"),
    ],
)
def test_a_fault_in_it_is_named(config, tmp_path, name, message):
    with pytest.raises(InputError, match=message):
        support.train(config, tmp_path / "run", f"model.name={name}")


def test_a_backbone_that_a_model_does_not_need_is_refused(reference):
    with pytest.raises(InputError, match="its own is cnn"):
        load_model(reference, backbone="net.py:build")
