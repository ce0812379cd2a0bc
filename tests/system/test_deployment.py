import re
import shlex
import shutil

from benchmarks.federation import BLOCKS, GUIDE, Federation, kill_marked
from tests import support

FOLDERS = "data.source=folders data.path=null federation.sites=2 federation.wait=200 tasks.count=1 training.rounds=1"


def test_a_deployment_learns_and_is_extended_with_the_weights_of_an_in_process_one(config, tmp_path_factory):
    from server_app.cli.in_process import InProcessGrid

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


def test_the_systemd_units_start_the_documented_commands():
    def words(command):
        return shlex.split(re.sub(r"\$\{(\w+)\}", r"$\1", command.replace("\\\n", " ")))

    units = re.findall(r"ExecStart=/opt/can-flower/((?:.*\\\n)*.*)", GUIDE)

    assert [words(unit) for unit in units] == [words(BLOCKS[name]) for name in ("superlink", "worker", "supernode")]
