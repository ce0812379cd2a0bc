"""Lost ledgers, those of earlier releases, the history, scores at the sites, and what a refused run leaves."""

import json
import os
import re
import shutil
from datetime import UTC, datetime

import numpy as np
import pytest

from can_flower import load_model
from can_flower.console import as_log, say
from can_flower.data.marks import hashes_of
from can_flower.errors import InputError
from client_app.site import decoded, instructing
from server_app.editing import classes
from server_app.editing.edits import undo
from server_app.runs.directory import RunDirectory
from server_app.runs.verification import verify
from server_app.settings.reading import parse_overrides
from server_app.training.site_evaluation import evaluate_at_sites
from tests import support
from tests.integration.editing.common import content
from tests.support.grids import SITES, Killed
from tests.support.living import KINDS, Faulty, World
from tests.support.trust import Sites


def test_a_site_that_has_lost_its_state_is_refused_until_that_is_restored(learnt, tmp_path, capsys):
    world = learnt()
    world.state("west").rename(tmp_path / "backup")
    world.fill(6, ["blue"])

    assert world.extend()["absent"] == ["west"]
    assert "west has lost its ledger" in capsys.readouterr().err
    assert world.counts() == {"red": 36, "green": 36, "blue": 12}
    shutil.rmtree(world.state("west"))
    (tmp_path / "backup").rename(world.state("west"))
    world.extend()
    world.assert_has()


def test_a_lost_ledger_is_rebuilt_from_the_pictures_that_are_declared(learnt):
    world = learnt()
    shutil.rmtree(world.state("west"))

    instructing.rebuild(world.records("west"), [world.folder("west")])
    world.add("west", "red", 5)
    world.extend()

    world.assert_has()
    assert [each["kind"] for each in world.history()] == ["run", "rebuild", "extend"]
    world.leave("west")
    world.extend()
    world.assert_has([each for each in world.pictures if each.site != "west"])


def test_a_shared_source_without_its_ledgers_stops_extend_until_they_are_rebuilt(learnt, command):
    world = learnt("shared")
    shutil.rmtree(world.run / "ledger")
    assert "is missing" in command("verify", world.run, code=2)
    with pytest.raises(InputError, match="lacks the ledger of site-1, site-2, site-3"):
        world.extend()

    command("rebuild", world.run, world.folder("north"))
    assert len(world.extend()["tasks"]) == 1

    verify(world.run)
    world.correct(world.pictures[:2], "green")
    world.extend()
    world.assert_has()


def as_an_earlier_release_left_it(world):
    """No ledgers and no history. Each site with a folder of its own has the hashes of its pictures."""
    run = RunDirectory.open(world.run)
    (stage,) = run.manifest.stages
    stage.in_ledgers, run.checkpoint.ledgers, run.checkpoint.history, run.checkpoint.files = False, {}, [], {}
    for site in SITES if world.kind != "shared" else ():
        home = world.state(site) / run.manifest.run if world.kind == "deployed" else world.run / "sites" / site
        shutil.rmtree(home / "ledger", ignore_errors=True)
        (home / "learnt").mkdir(parents=True)
        (home / f"learnt/{stage.name}-1").write_bytes(hashes_of(each.pixels for each in world.of(site)).tobytes())
    shutil.rmtree(world.run / "ledger", ignore_errors=True)
    run.save_manifest()
    run.record_files()


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_of_an_earlier_release_counts_nothing_twice_and_can_be_given_ledgers(learnt, capsys, kind):
    world = learnt(kind)
    as_an_earlier_release_left_it(world)
    old = list(world.pictures)
    world.fill(6, ["blue"])
    more = world.add("north", "red", 6)

    world.extend()

    assert "kept no record of each picture's class" in capsys.readouterr().err
    world.assert_has([each for each in world.pictures if kind != "shared" or each not in more])
    assert [(each["kind"], each["time"] is None) for each in world.history()] == [("run", True), ("extend", False)]
    for site in SITES if kind == "deployed" else ["north"]:
        instructing.rebuild(world.records(site), [each.path for each in old])
    world.extend()
    world.correct(old[:6], "green")
    world.extend()
    world.assert_has()


def test_history_dates_each_change_and_the_report_shows_it(learnt, command):
    started = datetime.now(UTC).replace(microsecond=0)
    world = learnt("shared", "report.html=true", "data.holdout=0.2")
    first = sum(world.counts().values())
    world.fill(10, ["blue"])
    world.extend()
    classes.rename(world.run, "red", "<rot>")

    entries = json.loads(command("history", world.run, "--json"))

    counts = [(each["kind"], each["added"], each["corrected"], each["erased"]) for each in entries]
    assert counts == [("run", first, 0, 0), ("extend", world.counts()["blue"], 0, 0), ("rename", 0, 0, 0)]
    times = [started, *(datetime.fromisoformat(each["time"]) for each in entries), datetime.now(UTC)]
    assert times == sorted(times) and [each["accuracy"] for each in entries] == [100, 100, None]
    assert command("history", world.run).splitlines()[-1].endswith("red, <rot>")
    page = (world.run / "report.html").read_text()
    assert "Accuracy over time" in page and "rename red &lt;rot&gt;" in page and entries[0]["time"][:10] in page


def test_the_lines_of_a_log_and_of_the_rounds_have_their_time(reference, capsys):
    with as_log():
        say("north has joined")
    say("Finished")

    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\+00:00 north has joined\nFinished\n", capsys.readouterr().err)
    assert datetime.fromisoformat(support.rounds(reference)[0]["time"]).tzinfo == UTC


def scored_at_sites(world):
    world.grid = Faulty(world, SITES)
    overrides = parse_overrides([f"model.name={world.backbone}"], world.root)
    return evaluate_at_sites(world.run, overrides, support.runtime(world.grid))


def test_the_sites_score_the_model_under_masks_and_calibrate_it_again_after_a_mend(tmp_path):
    world = World(tmp_path).fill(names=["red", "green", "blue"])
    world.train()
    with pytest.raises(InputError, match="too few pictures to score on"):
        scored_at_sites(world)
    for seed, site in enumerate(SITES, start=1000):
        for name, colour in [("red", "red"), ("green", "green"), ("blue", "green")]:
            support.write_class(world.folder(site) / "test" / name, support.pictures(colour, 4, seed + 10 * len(name)))
    before = content(world.run)

    figures = scored_at_sites(world)

    assert (figures["images"], figures["confusion"]["blue"]) == (36, {"green": 12})
    assert content(world.run) == before and not list(tmp_path.glob("*/state/*/images"))
    assert all(line["masked"] for line in world.audit("north") if line["kind"] == "evaluate")
    classes.merge(world.run, "green", ["blue"], world.backbone)
    assert load_model(world.run, backbone=world.backbone).model.calibration is None

    assert scored_at_sites(world)["accuracy"] == support.results(world.run)["final_accuracy"] == 100
    assert load_model(world.run, backbone=world.backbone).model.calibration.images == 36
    verify(world.run)
    undo(world.run)
    assert content(world.run) == before


def test_without_test_folders_the_sites_score_what_they_hold_out(learnt):
    world = learnt("deployed", "data.holdout=0.3")

    assert scored_at_sites(world)["images"] == len(world.waiting()) > 0


@pytest.mark.parametrize("policy", ["methods: [can]", "minimum_count: 6"])
def test_a_refused_run_leaves_no_decoded_picture_at_any_site(config, tmp_path, policy):
    sites = Sites(tmp_path, west=policy)

    with pytest.raises(InputError, match="refused by its policy"):
        support.train(
            config, tmp_path / "run", "method.name=closed-form", "data.path=null", "data.source=folders", grid=sites
        )

    assert any(line["kind"] == "query.describe" and "held" in line for line in sites.audit("north"))
    assert not list(tmp_path.glob("*/state/*/images"))


def test_the_decoded_pictures_of_an_abandoned_run_go_after_a_day(tmp_path):
    world = World(tmp_path).fill()

    def die(site):
        raise Killed

    world.fault = die
    with pytest.raises(Killed):
        world.train()
    (images,) = world.state("north").glob("*/images")

    decoded.clear_abandoned(world.state("north"))
    assert np.fromfile(next(images.glob("*.pixels")), np.uint8).size == 24 * 8 * 8 * 3
    os.utime(images, (0, images.stat().st_mtime - 25 * 3600))
    decoded.clear_abandoned(world.state("north"))

    assert not images.exists()
    world.fault = lambda site: False
    world.resume()
    world.assert_has()
