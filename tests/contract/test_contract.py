"""What every method must do. A new row in the method table is tested here without more ado."""

import shutil

import numpy as np
import pytest
from safetensors.torch import load

from can_flower import load_model
from can_flower.errors import UnsupportedError
from can_flower.messages import decode
from can_flower.methods.table import METHODS
from server_app.runtimes.in_process import InProcessGrid
from tests import support
from tests.support.grids import Counting, Hosts, Killed, Recording
from tests.support.leaks import leaks_in
from tests.support.pretend_gpu import pretend_gpus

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


def test_it_learns_to_tell_each_tasks_classes_apart_even_in_bfloat16(method, config, tmp_path):
    """Guessing gets both tasks right once in 3⁶ = 729 times. Every other run here is in float32."""
    sites = 2 if method.endswith("cfed") else 1  # Its reviewer needs a second site.
    support.write_folders(tmp_path / "data", support.COLOURS, train=2 * sites, test=1)
    # With fewer steps or more momentum, BatchNorm's statistics lag too far behind the weights.
    training = "training={precision: bfloat16, rounds: 1, epochs: 16, momentum: 0.5}"
    plain = "data.augmentation={padding: 0, brightness: 0}", "federation.dirichlet=null", "method.minimum_count=1"
    data = f"data.path={tmp_path}/data", "tasks.classes=[[red,green,blue],[cyan,pink,yellow]]"

    support.train(config, tmp_path / "run", method, training, f"federation.sites={sites}", *plain, *data)

    assert is_finite(tmp_path / "run")
    assert support.hits_within_tasks(tmp_path / "run", 1) == dict.fromkeys(support.COLOURS, 1)


def test_it_gives_a_model_that_predicts_as_it_was_scored(whole):
    out, content = whole[0], support.arrays()
    model, names = load_model(out), content["class_names"][content["y_test"]]
    known = np.isin(names, model.classes)

    answers = [name for name, _ in model.predict(content["x_test"][known])]

    assert model.classes == ["red", "green", "blue", "pink"] and is_finite(out)
    if not any(moment(message)[2] == "predictor" for message in whole[1][::2]):  # Or else it is a mean.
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
    assert not leaks_in(whole[1])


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
    deployed += ("method.minimum_count=1",)  # Unmasked, a site scores only if it holds out so many images.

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


@pytest.mark.parametrize(
    "size",
    [
        pytest.param(["training={rounds: 1, epochs: 1, batch_size: 8}"], id="brief"),
        pytest.param(["training={epochs: 3, batch_size: 4, precision: bfloat16}"], id="long", marks=pytest.mark.slow),
    ],
)
def test_it_works_on_a_pretend_gpu_and_waits_at_most_five_times_in_a_round(method, config, tmp_path, size):
    sites = 2 if method.endswith("cfed") else 1
    support.write_folders(tmp_path / "data", ["red", "green", "blue", "pink"], train=5 * sites, test=1)
    data = f"data.path={tmp_path}/data", f"federation.sites={sites}", "federation.dirichlet=null", BRIEF[1]

    with pretend_gpus(2) as gpus:
        grid = Counting(gpus)
        results = support.train(config, tmp_path / "run", method, *data, *size, "training.device=cuda:1", grid=grid)

    assert gpus.launches and results["final_accuracy"] is not None and is_finite(tmp_path / "run")
    assert not [waits for waits in grid.waits["round"] if not 0 < len(waits) <= 5]


@pytest.mark.parametrize("device", [support.CUDA, pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("precision", support.PRECISIONS)
def test_it_learns_three_tasks_on_a_gpu_as_on_the_cpu(method, config, tmp_path, device, precision):
    """Each class must be told from the other of its task in 8 of 10 new pictures. Forgetting does not count.

    The pictures of a class are alike, so a model that learnt nothing may give all ten one answer. That is one guess
    for each of six classes, and all are right once in 2⁶ = 64 times. Ten free guesses reach 8 in only 56 of 1,024.
    """
    training = f"training={{device: {device}, precision: {precision}, epochs: 8, momentum: 0.5}}"
    plain = "data.augmentation={padding: 0, brightness: 0}", "federation={sites: 2, dirichlet: null}"

    support.train(config, tmp_path, method, training, *plain)

    hits = support.hits_within_tasks(tmp_path, 10)
    assert hits.keys() == support.COLOURS.keys() and min(hits.values()) >= 8, hits
    assert is_finite(tmp_path)
