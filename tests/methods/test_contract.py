"""What every method must do. A new row in the method table is tested here without more ado."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load

from can_flower import load_model
from can_flower.errors import UnsupportedError
from can_flower.messages import decode
from server_app.cli.in_process import InProcessGrid
from server_app.methods import METHODS
from tests import support
from tests.grids import Hosts, Killed, Recording

BRIEF = ("training.epochs=1", "tasks.classes=[[red,green],[blue,pink]]")


def moment(message):
    envelope = decode(message.content)[1]
    return [envelope[key] for key in ("history", "round", "exchange", "site")]


class DyingAt(InProcessGrid):
    """The server dies when a site has answered the like of this message."""

    def __init__(self, message):
        super().__init__()
        self.moment = moment(message)

    def deliver(self, message):
        reply = super().deliver(message)
        if moment(message) == self.moment:
            raise Killed
        return reply


@pytest.fixture(scope="module", params=[pytest.param(name, marks=pytest.mark.xdist_group(name)) for name in METHODS])
def method(request, pretrained):
    pretrained(request.param)
    return f"method.name={request.param}"


@pytest.fixture(scope="module")
def whole(method, config, tmp_path_factory):
    """A run of two tasks, and its messages."""
    out, grid = tmp_path_factory.mktemp("whole"), Recording()
    support.train(config, out, method, *BRIEF, grid=grid)
    return out, grid.traffic


def is_finite(out):
    return all(tensor.isfinite().all() for tensor in load(support.weights(out)).values())


def test_it_learns_two_tasks_into_a_model_that_predicts_as_it_was_scored(whole):
    out, content = whole[0], support.arrays()
    model, names = load_model(out), content["class_names"][content["y_test"]]
    known = np.isin(names, model.classes)

    answers = [name for name, _ in model.predict(content["x_test"][known])]

    assert model.classes == ["red", "green", "blue", "pink"] and is_finite(out)
    if not any("predictor" in decode(message.content)[0].bundles for message in whole[1]):  # Or else it is a mean.
        assert 100 * np.mean(names[known] == answers) == pytest.approx(support.results(out)["final_accuracy"])


def test_it_resumes_to_the_same_weights_whatever_the_test_images_are(method, whole, config, tmp_path, capsys):
    content, (out, traffic) = support.arrays(), whole
    np.savez(tmp_path / "scrambled.npz", **content | {"x_test": 255 - content["x_test"][::-1]})
    sent, scrambled = traffic[::2], f"data.path={tmp_path}/scrambled.npz"
    in_the_last_round = ([message for message in sent if moment(message)[1]] or sent)[-2]

    with pytest.raises(Killed):
        support.train(config, tmp_path / "run", method, *BRIEF, scrambled, grid=DyingAt(in_the_last_round))
    with pytest.raises(Killed):  # And again at the very end, when the sites' state has moved on.
        support.resume(tmp_path / "run", grid=DyingAt(sent[-1]))
    support.resume(tmp_path / "run")

    assert support.weights(tmp_path / "run") == support.weights(out)
    assert "state is lost" not in capsys.readouterr().err


def test_no_real_image_travels(whole):
    content, payloads = support.arrays(), [decode(message.content)[0] for message in whole[1]]
    real = np.concatenate([content["x_train"], content["x_test"]]).reshape(-1, 192) / 1.0

    assert max(len(json.dumps(payload.values)) for payload in payloads) < 400  # An image as JSON is twice that.
    for bundle in {bundle for payload in payloads for bundle in payload.bundles.values()}:
        for tensor in bundle.tensors().values():
            if tensor.ndim > 1 and len(tensor) and tensor[0].numel() == 192:
                # Correlation finds a copy under any normalisation, in either layout.
                for images in (tensor, tensor.movedim(1, -1)):
                    with np.errstate(invalid="ignore"):
                        correlations = np.corrcoef(real, images.flatten(1).numpy())[: len(real), len(real) :]
                    assert not (correlations > 0.99).any()


def test_extending_it_without_the_old_images_gives_the_same_weights(method, whole, config, tmp_path):
    if len(support.results(whole[0])["tasks"]) == 1:
        pytest.skip("it learns everything at once")
    support.write_folders(tmp_path / "old", ["red", "green"], train=30)
    support.write_folders(tmp_path / "new", ["blue", "pink"], train=30)
    support.train(
        config, tmp_path / "run", method, BRIEF[0], f"data.path={tmp_path}/old", "tasks.classes=[[red,green]]"
    )
    shutil.rmtree(tmp_path / "old")

    results = support.extend(tmp_path / "run", f"data.path={tmp_path}/new")

    assert support.weights(tmp_path / "run") == support.weights(whole[0])
    assert results["accuracy"][1][0] is None and results["final_accuracy"] is None


def test_a_deployed_site_may_miss_a_round(method, config, tmp_path):
    hosts = Hosts(tmp_path)
    hosts.event = lambda site, task, number: (site, number) == ("south", 1)
    deployed = ("data.source=folders", "data.path=null", "data.holdout=0.2", "federation.deadline=0.05")

    results = support.train(config, tmp_path / "run", method, *BRIEF, *deployed, grid=hosts)

    assert results["final_accuracy"] is not None and is_finite(tmp_path / "run")
    for line in support.rounds(tmp_path / "run"):
        assert line["sites"] == (["north", "west"] if line["round"] == 1 else ["north", "south", "west"])


def test_it_works_with_twenty_sites_of_which_eight_take_part(method, config, tmp_path):
    support.write_folders(tmp_path / "data", ["red", "green", "blue", "pink"], train=20)
    many = ("federation.sites=20", "federation.participation=0.4", "federation.dirichlet=null", "training.rounds=1")
    data = (f"data.path={tmp_path}/data", "method.minimum_count=1")

    results = support.train(config, tmp_path / "run", method, *BRIEF, *many, *data)

    assert results["final_accuracy"] is not None and is_finite(tmp_path / "run")
    assert all(len(line["sites"]) == 8 for line in support.rounds(tmp_path / "run"))


def test_it_learns_domains_that_mix_old_and_new_classes_or_refuses_at_once(method, config, tmp_path):
    support.write_folders(tmp_path / "data/day", ["red", "green"], train=15)
    support.write_folders(tmp_path / "data/dusk", ["red", "green"], train=15, seed=1)
    support.write_folders(tmp_path / "data/night", ["red", "blue"], train=15, seed=2)
    domains = (f"data.path={tmp_path}/data", "data.domains=true", "training.rounds=1", "method.minimum_count=1")

    if "not for domains" in METHODS[method.partition("=")[2]].summary:
        with pytest.raises(UnsupportedError, match="domains"):
            support.train(config, tmp_path / "run", method, *domains)
        assert not (tmp_path / "run").exists()
        return
    results = support.train(config, tmp_path / "run", method, BRIEF[0], *domains)

    assert [domain for task in results["domains"] for domain in task] == ["day", "dusk", "night"]
    assert results["final_accuracy"] is not None and is_finite(tmp_path / "run")


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_it_learns_three_tasks_on_a_gpu(method, config, tmp_path):
    results = support.train(config, tmp_path, method, "tasks.count=3", "training.device=cuda")

    assert results["final_accuracy"] is not None and is_finite(tmp_path)
