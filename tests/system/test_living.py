"""A history of changes under ``serve`` and ``join``, with kills on both sides."""

import json
import shutil
from random import Random

import pytest

from benchmarks.federation import Federation, wait_for
from server_app.cli.main import execute
from server_app.runs.directory import RunDirectory
from tests import support
from tests.support.grids import SITES
from tests.support.living import World, change_at_random


class Hosted(World):
    """Its sites' folders are those of real hosts, and its erasures go through the command."""

    def __init__(self, federation):
        super().__init__(federation.root)
        self.federation = federation

    def folder(self, site):
        return self.root / site / "images"

    def state(self, site):
        return self.federation.kit(site) / "state"

    def erase(self, pictures, *, delete=True):
        kit = self.federation.kit(pictures[0].site)
        assert execute(["erase", str(kit), *(str(each.path) for each in pictures)]) == 0
        for each in pictures:
            self.pictures.remove(each)
            each.path.unlink()

    def start_site(self, site):
        self.federation.start(site, "join", "--device", "cpu", "--backbone", self.backbone)

    def command(self, name, *words):
        """Start a command at the server, as ``run`` or ``extend`` of the README."""
        words = (f"model.name={self.backbone}", "federation.wait=200", *words)
        return self.federation.start("server", name, *words, config=self.root / "settings.yaml")

    def finish(self, name, *words):
        assert self.command(name, *words).wait(900) == 0, self.federation.log("server", name)

    def wait_for_more(self, site, exchange):
        """Return once the site has answered this exchange once more."""
        log = self.federation.kit(site) / "audit.jsonl"
        before = log.read_text().count(f'"{exchange}"')
        wait_for(lambda: log.read_text().count(f'"{exchange}"') > before, f"{site}'s {exchange}")


@pytest.mark.slow
def test_a_history_under_serve_and_join_gives_the_model_of_one_new_run(tmp_path_factory, capsys):
    with Federation(tmp_path_factory.mktemp("hosts")) as federation:
        federation.set_up(SITES)
        world, random = Hosted(federation).fill(14, ["red", "green", "blue"]), Random(0)
        for site in SITES:
            (federation.kit(site) / "policy.yaml").write_text("minimum_count: 1")
            world.start_site(site)
        world.finish("run")

        for victim in ("server", "south"):
            for _ in range(10):
                change_at_random(world, random)
            world.fill(5, ["red"])
            extend = world.command("extend")
            world.wait_for_more("south", "moments")
            federation.kill(victim, "extend" if victim == "server" else "join")
            if victim == "server":
                extend.wait(60)
                world.finish("extend" if RunDirectory.open(world.run).finished else "resume")
            else:
                world.start_site(victim)
                assert extend.wait(900) == 0, federation.log("server", "extend")
            world.assert_promise()

        assert execute(["leave", str(federation.kit("west"))]) == 0
        world.pictures = [each for each in world.pictures if each.site != "west"]
        for site, name in sorted({(each.site, each.name) for each in world.waiting()}):
            world.add(site, name, 1)
        world.finish("extend", "method.minimum_count=1")
        world.assert_has()
        world.assert_predicts_as_a_new_run()

        tests = support.write_folders(world.root / "tests", ["red", "green"], seed=10**6) / "test"
        shutil.copytree(tests, world.folder("north") / "test")
        capsys.readouterr()
        words = ["--federation", str(federation.kit("server")), "--backbone", world.backbone, "--json"]
        assert execute(["evaluate", str(world.run), *words]) == 0
        assert json.loads(capsys.readouterr().out)["images"] == 10
        assert world.history()[-1]["about"] == ["west"]
        assert federation.log("north", "join").startswith("20")
