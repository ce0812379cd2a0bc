import re
import shlex
import shutil

import pytest

from benchmarks.federation import BLOCKS, GUIDE, Federation, kill_marked
from server_app.cli.in_process import InProcessGrid
from server_app.methods import METHODS
from tests import support

FOLDERS = "data.source=folders data.path=null federation.sites=2 federation.wait=200 tasks.count=1 training.rounds=1"
ALONE = FOLDERS.replace("sites=2", "sites=1")


def test_a_deployment_learns_and_is_extended_with_the_weights_of_an_in_process_one(config, tmp_path_factory):
    root = tmp_path_factory.mktemp("hosts")
    with Federation(root) as federation:
        federation.set_up(["north", "south"])
        nodes = {
            node: {"name": site, "data": str(root / site / "data"), "state": str(root / "twin" / site)}
            for node, site in [(2, "north"), (3, "south")]
        }
        support.write_folders(root / "north/data", ["red", "green"], test=0)
        support.write_folders(root / "south/data", ["green", "blue"], test=0, seed=1)
        federation.start_site("north")
        federation.start_site("south", worker=False)

        federation.call("server", "run", CONFIG=str(config), OVERRIDES=FOLDERS)
        first = support.results(federation.out)
        assert first["status"] == "finished", federation.log("server", "run")
        assert first["tasks"] == [["blue", "green", "red"]]
        assert first["evaluated_on"] == "held-out"
        assert first["final_accuracy"] is not None
        assert not list(root.glob("*/state/*/images/*")), "decoded images must not outlive the run"
        support.train(config, root / "twin/run", *FOLDERS.split(), grid=InProcessGrid(nodes))

        kill_marked(f"{root}/south/")
        for site in ("north", "south"):
            shutil.rmtree(root / site / "data")
        support.write_folders(root / "north/data", ["pink", "cyan"], test=0)
        # The killed site still counts as online for a minute, and is not waited for.
        overrides = ["federation.sites=1", "federation.wait=1", "data.holdout=0", "method.experts=false"]
        federation.call("server", "extend", OVERRIDES=shlex.join(overrides))
        support.extend(root / "twin/run", *overrides, grid=InProcessGrid({2: nodes[2]}))

    assert support.results(federation.out)["tasks"][1] == ["cyan", "pink"], federation.log("server", "extend")
    assert support.weights(federation.out) == support.weights(root / "twin/run")


def test_a_sites_cache_survives_a_restart_of_its_supernode(config, tmp_path_factory):
    root, cached = tmp_path_factory.mktemp("hosts"), f"{ALONE} method.name=cache data.holdout=0"
    with Federation(root) as federation:
        federation.set_up(["north"])
        support.write_folders(root / "north/data", ["red", "green"], test=0)
        federation.start_site("north")
        federation.call("server", "run", CONFIG=str(config), OVERRIDES=cached)

        federation.stop_site("north")
        shutil.rmtree(root / "north/data")
        support.write_folders(root / "north/data", ["blue"], test=0)
        federation.start_site("north")
        federation.call("server", "extend", OVERRIDES="federation.wait=200")

    # The 20 new images, and the 12 that it kept of those that are gone.
    assert [line["examples"] for line in support.rounds(federation.out)] == [40, 32], federation.log("server", "extend")


@pytest.fixture(scope="module")
def deployed(tmp_path_factory):
    with Federation(tmp_path_factory.mktemp("hosts")) as federation:
        federation.set_up(["north"])
        support.write_folders(federation.root / "north/data", ["red", "green", "blue", "pink"], train=8, test=0)
        federation.start_site("north")
        yield federation


@pytest.mark.slow
@pytest.mark.xdist_group("deployed")
@pytest.mark.parametrize("method", METHODS)
def test_every_method_gives_the_same_weights_when_deployed(config, pretrained, deployed, tmp_path, method):
    pretrained(method)
    overrides = f"{ALONE.replace('count=1', 'count=2')} method.name={method} data.holdout=0"
    node = {"name": "north", "data": str(deployed.root / "north/data"), "state": str(tmp_path / "state")}

    deployed.call("server", "run", CONFIG=str(config), OVERRIDES=overrides, RUN=str(tmp_path / "run"))
    support.train(config, tmp_path / "twin", *overrides.split(), grid=InProcessGrid({2: node}))

    assert support.results(tmp_path / "run")["status"] == "finished", deployed.log("server", "run")
    assert support.weights(tmp_path / "run") == support.weights(tmp_path / "twin")


def test_the_systemd_units_start_the_documented_commands():
    def words(command):
        return shlex.split(re.sub(r"\$\{(\w+)\}", r"$\1", command.replace("\\\n", " ")))

    units = re.findall(r"ExecStart=/opt/can-flower/((?:.*\\\n)*.*)", GUIDE)

    assert [words(unit) for unit in units] == [words(BLOCKS[name]) for name in ("superlink", "worker", "supernode")]
