"""Deployed sites and their faults, on the in-process Grid. tests/system has them on real hosts."""

import shutil

import pytest
from safetensors.torch import load

from can_flower import load_model
from can_flower.errors import FederationError, InputError
from can_flower.messages import decode, encode
from strategies.federation import delivery
from tests import support
from tests.support.grids import Hosts, Killed

DEPLOYED = ("data.source=folders", "tasks.classes=[[red,green],[blue,pink]]", "training.rounds=4", "data.holdout=0")

COUNTING = """\
import torch

from client_app.learners.base import Learner
from server_app.methods import Method


class Counting(Learner):
    def train(self):
        self.state["rounds"] = self.state.get("rounds", torch.tensor(0)) + 1
        reply = super().train()
        reply.values["loss"] = float(self.state["rounds"])
        return reply


METHOD = Method(learner=Counting)
"""


@pytest.fixture
def hosts(tmp_path):
    return Hosts(tmp_path)


@pytest.fixture
def deploy(config, tmp_path, hosts):
    def deploy(*overrides):
        given = dict(each.split("=", 1) for each in [*DEPLOYED, "data.path=null", *overrides])
        return support.train(config, tmp_path / "run", *map("=".join, given.items()), grid=hosts)

    return deploy


def attendance(tmp_path):
    return ["".join(site[0] for site in line["sites"]) for line in support.rounds(tmp_path / "run")]


def test_labels_go_by_name_and_sites_score_their_own_share(deploy, hosts, tmp_path):
    for site, names in [("north", ["red", "green"]), ("south", ["green", "blue"]), ("west", ["blue", "red"])]:
        shutil.rmtree(tmp_path / site)
        support.write_folders(tmp_path / site / "data", names, train=40, test=0)

    results = deploy(
        "tasks.classes=null", "tasks.count=1", "data.holdout=null", "training.rounds=10", "method.name=finetune"
    )

    model = load_model(tmp_path / "run")
    assert model.classes == ["blue", "green", "red"]
    assert [name for name, _ in model.predict(support.pictures(name, 1)[0] for name in model.classes)] == model.classes
    assert (results["evaluated_on"], results["final_accuracy"]) == ("held-out", 100)


def test_test_images_on_the_server_are_used_instead(deploy, tmp_path):
    support.write_class(tmp_path / "server/val/red", support.pictures("red", 3))

    results = deploy(f"data.path={tmp_path}/server", "data.holdout=null", "method.name=finetune")

    assert results["evaluated_on"] == "test"
    assert results["accuracy"][1][1] is None and results["accuracy"][1][0] is not None
    assert support.rounds(tmp_path / "run")[0]["examples"] == 3 * 16


def test_a_silent_site_misses_its_round_and_comes_back(deploy, hosts, tmp_path, capsys):
    hosts.event = lambda *moment: moment == ("south", 2, 2)

    deploy("federation.deadline=0.2")

    assert attendance(tmp_path) == ["nsw"] * 5 + ["nw", "nsw", "nsw"]
    assert "south: no reply within 0.2 s" in capsys.readouterr().err


def test_a_site_is_known_by_name_under_a_new_node_id_and_without_its_state(deploy, hosts, tmp_path, config):
    def event(*moment):
        if moment == ("west", 2, 1):
            shutil.rmtree(tmp_path / "south/state")
        if moment == ("west", 2, 2):
            del hosts.nodes[2]
            hosts.start("north", node=77)

    hosts.event = event
    deploy()
    support.train(config, tmp_path / "calm", *DEPLOYED, "data.path=null", grid=Hosts(tmp_path))

    assert support.weights(tmp_path / "run") == support.weights(tmp_path / "calm")


def test_a_site_joins_in_mid_task(deploy, hosts, tmp_path):
    hosts.event = lambda *moment: moment == ("west", 2, 2) and hosts.start("east")

    results = deploy()

    assert attendance(tmp_path) == ["nsw"] * 6 + ["ensw"] * 2
    assert results["budgets"][1]["east"] == [12]


def test_a_round_below_the_quorum_is_repeated_from_the_same_state(deploy, hosts, tmp_path):
    (tmp_path / "counting.py").write_text(COUNTING)
    lost = [("south", 1, 2), ("north", 1, 2)]

    def event(*moment):
        if moment == ("west", 2, 1):
            raise Killed
        return moment in lost and not lost.remove(moment)

    hosts.event = event
    with pytest.raises(Killed):
        deploy(f"method.name={tmp_path}/counting.py:METHOD", "federation.deadline=0.2")
    support.resume(tmp_path / "run", f"method.name={tmp_path}/counting.py:METHOD", grid=Hosts(tmp_path))

    # Each site counts its rounds in its state, and reports the count as its loss.
    assert [line["loss"] for line in support.rounds(tmp_path / "run")] == [1, 2, 3, 4, 5, 6, 7, 8]
    states = [load(path.read_bytes())["rounds"].item() for path in tmp_path.glob("west/state/*/states/*")]
    assert sorted(states) in ([7, 8], [6, 7, 8])  # The checkpoint on disk may be a round behind.


def test_a_lost_state_is_reported(deploy, hosts, tmp_path, capsys):
    (tmp_path / "counting.py").write_text(COUNTING)
    hosts.event = lambda *moment: moment == ("west", 1, 2) and shutil.rmtree(tmp_path / "west/state")

    deploy(f"method.name={tmp_path}/counting.py:METHOD")

    assert "west: its stored state is lost" in capsys.readouterr().err
    # West stays in all 8 rounds. It loses its count after the second, and counts the other 6 afresh.
    assert attendance(tmp_path) == ["nsw"] * 8
    assert max(load(path.read_bytes())["rounds"].item() for path in tmp_path.glob("west/state/*/states/*")) == 6


def test_without_a_quorum_the_run_stops_and_names_who_is_missing(deploy, hosts, tmp_path):
    def event(*moment):
        if moment == ("west", 1, 2):
            del hosts.nodes[2], hosts.nodes[3]

    hosts.event = event
    with pytest.raises(FederationError, match="did not come back: north, south"):
        deploy()

    assert support.resume(tmp_path / "run", grid=Hosts(tmp_path))["status"] == "finished"
    assert attendance(tmp_path) == ["nsw"] * 8


def test_a_resume_counts_the_quorum_over_all_who_hold_the_task(deploy, hosts, tmp_path):
    def event(*moment):
        if moment == ("west", 1, 3):
            raise Killed

    hosts.event = event
    with pytest.raises(Killed):
        deploy("method.name=finetune", "federation.sites=1", "federation.quorum=0.6")

    # Two of the three make the quorum, although one site is enough to start.
    with pytest.raises(FederationError, match="quorum is 2 sites, and these did not come back: south, west"):
        support.resume(tmp_path / "run", grid=Hosts(tmp_path, ["north"]))
    assert support.resume(tmp_path / "run", grid=Hosts(tmp_path, ["north", "west"]))["status"] == "finished"
    assert attendance(tmp_path) == ["nsw"] * 2 + ["nw"] * 6


def test_two_sites_with_one_name_are_refused(deploy, hosts, tmp_path, capsys):
    hosts.start("north", node=9)
    with pytest.raises(InputError, match="Two sites are named 'north': the nodes 2 and 9"):
        deploy()

    del hosts.nodes[9]
    hosts.event = lambda *moment: moment == ("west", 1, 1) and hosts.start("north", node=9)
    deploy("method.name=finetune")
    assert "Refused node 9: Two sites are named 'north'" in capsys.readouterr().err


def test_another_protocol_is_refused_by_either_side(deploy, hosts, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(InputError, match="north speaks protocol 7, and the server 8"):
        patch.setattr(delivery, "PROTOCOL", 8)
        deploy()

    def newer(message):
        payload, envelope = decode(message.content)
        message.content = encode(payload, envelope | {"protocol": 8})
        return Hosts.deliver(hosts, message)

    hosts.deliver = newer
    with pytest.raises(InputError, match="north: it speaks protocol 7, and the server 8"):
        deploy()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": "/no/such"}, "/no/such is not a folder"),
        ({"data": "relative"}, "node-config.data: relative must be an absolute path"),
        ({"devise": "cpu"}, "'node-config.devise'. The nearest is 'node-config.device'"),
        ({"device": "cuda:99"}, "The device is 'cuda:99'"),
    ],
)
def test_a_site_that_is_set_up_wrongly_is_named(deploy, hosts, capsys, change, message):
    hosts.nodes[2] |= change

    with pytest.raises(InputError, match=r"north: .* The site's own log has the details"):
        deploy()
    assert message in capsys.readouterr().err


def test_too_few_sites_are_named(deploy):
    with pytest.raises(FederationError, match=r"Only 3 of 7 sites .*'north', 'south', 'west'"):
        deploy("federation.sites=7")
