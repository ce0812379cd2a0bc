"""Whole runs on a real SuperLink, with every party on this host."""

import json
import shutil
import signal
import subprocess
import sys
import threading
import zipfile

import pytest
from flwr.app import Message

from benchmarks.federation import Federation, StockFederation, wait_for
from can_flower.messages import Payload, encode
from can_flower.methods.table import METHODS
from server_app.runtimes.in_process import InProcessGrid
from tests import support
from tests.system import by_hand

FOLDERS = "data.source=folders data.path=null federation.sites=2 federation.wait=200 tasks.count=1 training.rounds=1"
ALONE = FOLDERS.replace("sites=2", "sites=1")


def set_up_two_sites(federation):
    federation.set_up(["north", "south"])
    support.write_folders(federation.root / "north/images", ["red", "green"], test=0)
    support.write_folders(federation.root / "south/images", ["green", "blue"], test=0, seed=1)


def twins(root, *sites):
    """Nodes in this process, with the sites' own images."""
    folders = [{"data": str(root / site / "images"), "state": str(root / "twin" / site)} for site in sites]
    return InProcessGrid({2 + place: {"name": site} | folders[place] for place, site in enumerate(sites)})


def test_kits_lead_to_a_finished_and_extended_run_with_the_weights_of_an_in_process_one(config, tmp_path_factory):
    root = tmp_path_factory.mktemp("hosts")
    with Federation(root) as federation:
        set_up_two_sites(federation)
        federation.start_site("north")
        federation.start_site("south")

        said = federation.call("server", "run", *FOLDERS.split(), config=config)
        first = support.results(federation.out)
        assert "north joined with 40 images" in said and f"Finished: {federation.out}" in said
        assert first["tasks"] == [["blue", "green", "red"]]
        assert first["evaluated_on"] == "held-out" and first["final_accuracy"] is not None
        assert not list(root.glob("*/kits/*/state/*/images/*")), "decoded images must not outlive the run"
        audit = (federation.kit("north") / "audit.jsonl").read_text().splitlines()
        assert {"train", "model"} <= {json.loads(line)["kind"] for line in audit}
        assert "Every site has the model" in said and "Received the model" in federation.log("north", "join")
        assert support.weights(federation.kit("north")) == support.weights(federation.out)
        support.train(config, root / "twin/run", *FOLDERS.split(), grid=twins(root, "north", "south"))

        assert federation.shell("server", "remove", "can-flower federation remove kits --sites south").wait(60) == 0
        for site in ("north", "south"):
            shutil.rmtree(root / site / "images")
        support.write_folders(root / "north/images", ["pink", "cyan"], test=0)
        overrides = ["data.holdout=0", "method.experts=false"]
        assert "waits for the sites (1)" in federation.call("server", "extend", *overrides)
        support.extend(root / "twin/run", "federation.sites=1", *overrides, grid=twins(root, "north"))

        assert support.weights(federation.kit("north")) == support.weights(federation.out)
        assert support.weights(federation.kit("south")) != support.weights(federation.out)
        assert federation.processes["south", "join"].wait(120) == 2
        assert "does not accept south's key" in federation.log("south", "join")
        federation.processes["north", "join"].kill()
        federation.processes["server", "serve"].terminate()
        assert federation.processes["server", "serve"].wait(60) == 0
        wait_for(lambda: not any(map(federation.running, ("server", "north", "south"))), "every process to end", 60)

    assert support.results(federation.out)["tasks"][1] == ["cyan", "pink"]
    assert support.weights(federation.out) == support.weights(root / "twin/run")


@pytest.mark.slow
def test_a_stock_superlink_and_supernodes_give_the_same_weights(config, tmp_path_factory):
    root = tmp_path_factory.mktemp("hosts")
    with StockFederation(root) as federation:
        set_up_two_sites(federation)
        federation.start_site("north", worker=True)
        federation.start_site("south")

        said = federation.flower_run("run", config, FOLDERS)
        assert support.results(federation.out)["status"] == "finished", said
        support.train(config, root / "twin/run", *FOLDERS.split(), grid=twins(root, "north", "south"))

        federation.kill("south", "supernode")
        support.write_folders(root / "north/images", ["pink", "cyan"], test=0)
        # The killed site still counts as online for a minute, and is not waited for.
        overrides = "federation.sites=1 federation.wait=1 data.holdout=0 method.experts=false"
        said = federation.flower_run("extend", config, overrides)
        support.extend(root / "twin/run", *overrides.split(), grid=twins(root, "north"))

    assert support.results(federation.out)["tasks"][1] == ["cyan", "pink"], said
    assert support.weights(federation.out) == support.weights(root / "twin/run")


@pytest.mark.slow
def test_flwr_run_under_serve_leaves_the_model_in_the_kit(config, tmp_path_factory):
    with Federation(tmp_path_factory.mktemp("hosts")) as federation:
        federation.set_up(["north"])
        support.write_folders(federation.root / "north/images", ["red", "green"], test=0)
        federation.start_site("north")

        said = federation.flower_run("run", config, f"{ALONE} method.name=closed-form")

        assert support.results(federation.out)["status"] == "finished", said
        wait_for((federation.kit("north") / "model.json").exists, "the model", 60)
        assert support.weights(federation.kit("north")) == support.weights(federation.out)


@pytest.mark.slow
def test_flwr_run_under_serve_binds_a_name_to_its_key(config, tmp_path_factory):
    with Federation(tmp_path_factory.mktemp("hosts")) as federation:
        federation.set_up(["north"])
        site = by_hand.site_of(federation.kit("north"))
        federation.status()
        node = by_hand.activate(*site)

        def pose_as_south():
            content = encode(Payload({"name": "south"}), {"site": "south"})
            reply = Message(content, reply_to=by_hand.next_message(*site, node))
            by_hand.send(*site, reply, *by_hand.parts_of(reply))

        threading.Thread(target=pose_as_south, daemon=True).start()
        said = federation.flower_run("run", config, ALONE)

    assert "The site with north's key does not describe itself by that name." in said


@pytest.mark.slow
def test_a_wheel_serves_and_a_sites_cache_survives_its_restart(config, tmp_path_factory):
    root, cached = tmp_path_factory.mktemp("hosts"), f"{ALONE} method.name=cache data.holdout=0"
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", root], cwd=support.ROOT, check=True
    )
    with Federation(root) as federation, zipfile.ZipFile(next(root.glob("*.whl"))) as wheel:
        wheel.extractall(root / "installed")
        federation.variables["PYTHONPATH"] = str(root / "installed")
        federation.set_up(["north"])
        support.write_folders(root / "north/images", ["red", "green"], test=0)
        federation.start_site("north")
        federation.call("server", "run", *cached.split(), config=config)

        federation.processes["north", "join"].send_signal(signal.SIGINT)
        assert federation.processes["north", "join"].wait(60) == 0
        assert not federation.running("north") and not federation.status()["sites"]["north"]["online"]
        shutil.rmtree(root / "north/images")
        support.write_folders(root / "north/images", ["blue"], test=0)
        federation.start_site("north")
        said = federation.call("server", "extend")

    # The 20 new images, and the 12 that it kept of those that are gone.
    assert [line["examples"] for line in support.rounds(federation.out)] == [40, 32], said


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    with Federation(tmp_path_factory.mktemp("hosts")) as federation:
        federation.set_up(["north"])
        (federation.kit("north") / "policy.yaml").write_text(f"methods: [{', '.join(METHODS)}]")
        support.write_folders(federation.root / "north/images", ["red", "green", "blue", "pink"], train=8, test=0)
        federation.start_site("north")
        yield federation


@pytest.mark.slow
@pytest.mark.xdist_group("deployed")
@pytest.mark.parametrize("method", METHODS)
def test_every_method_gives_the_same_weights_when_deployed(config, pretrained, deployed, tmp_path, method):
    pretrained(method)
    overrides = f"{ALONE.replace('count=1', 'count=2')} method.name={method} data.holdout=0".split()
    deployed.out = tmp_path / "run"

    deployed.call("server", "run", *overrides, config=config)
    support.train(config, tmp_path / "twin", *overrides, grid=twins(deployed.root, "north"))

    assert support.weights(tmp_path / "run") == support.weights(tmp_path / "twin")
