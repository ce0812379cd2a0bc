"""``extend`` makes the model agree with the folders."""

import shutil

import pytest

from can_flower import load_model
from can_flower.data import folders
from can_flower.errors import InputError
from server_app.editing import classes
from server_app.editing.edits import undo
from server_app.runs.verification import verify
from tests import support
from tests.integration.editing.common import content
from tests.support.living import KINDS, World


@pytest.mark.parametrize("kind", KINDS)
def test_ten_pictures_that_were_filed_wrongly_move_to_their_class(tmp_path, capsys, kind):
    world = World(tmp_path, kind).fill()
    misfiled = world.add("north", "red", 10, colour="green")
    world.train()

    world.correct(misfiled, "green")
    world.extend()

    world.assert_has()
    said = capsys.readouterr().err
    assert said.index("Found: 0 new, 10 corrected, 0 to erase.") < said.index(
        "Changed: 0 added, 10 corrected, 0 erased."
    )


@pytest.mark.parametrize("shares", ["false", "true"])
def test_a_correction_can_start_a_class(learnt, shares):
    world = learnt("folders", f"method.keep_shares={shares}")
    world.correct(world.of("west", "red")[:6], "blue")
    world.add("north", "green", 5)

    world.extend()

    world.assert_has()


def test_a_correction_of_too_few_waits_until_enough_have_gathered_over_the_sites(learnt):
    world = learnt()
    world.correct(world.of("north", "red")[:3], "green")

    assert world.extend()["left_out"] == {"images": 72, "left_out": 3}
    assert world.counts() == {"red": 36, "green": 36}
    for site in ("south", "west"):  # Less the largest part, five are left.
        world.correct(world.of(site, "red")[:3], "green")
    assert world.extend()["left_out"] == {"images": 72, "left_out": 0}
    world.assert_has()


def test_a_correction_waits_if_an_earlier_sum_less_it_would_be_one_picture(learnt):
    world = learnt()
    batch = world.add("north", "blue", 6)
    world.extend()
    world.correct(batch[:5], "red")

    assert world.extend()["left_out"]["left_out"] == 5
    world.correct(batch[5:], "red")
    world.extend()
    world.assert_has()


def test_one_more_picture_in_a_shared_folder_counts_once_and_a_copied_folder_not_at_all(tmp_path):
    world = World(tmp_path, "shared", "method.minimum_count=1")
    for name in ("red", "green"):
        world.add("north", name, 40)
    world.train()

    world.add("north", "red", 1)
    world.extend()
    world.extend(f"data.path={shutil.copytree(tmp_path / 'data', tmp_path / 'copy')}")

    world.assert_has()
    assert [each["added"] for each in world.history()] == [80, 1]


def test_a_picture_whose_move_would_make_it_a_test_picture_is_still_corrected(tmp_path):
    world = World(tmp_path, "shared").fill(20)
    world.train(f"data.path={tmp_path}/data/train", "data.separate_copies=false")
    before = [each for each in world.pictures if each not in world.waiting()]
    moved = [each for each in before if each.name == "red"][:25]  # By chance, five would be drawn for testing.

    world.correct(moved, "green")
    world.extend()

    world.assert_has(before)


@pytest.mark.parametrize("kind", ["folders", "deployed"])
def test_a_renamed_site_counts_nothing_twice_and_keeps_its_ledger(learnt, tmp_path, kind):
    world = learnt(kind)
    home = world.folder("west") if kind == "folders" else tmp_path / "west"
    world.correct(world.of("west", "red")[:6], "green")
    home.rename(home.with_name("east"))

    results = world.extend(sites=["east", "north", "south"])

    world.assert_has()
    assert results["absent"] == []


@pytest.mark.parametrize("kind", KINDS)
def test_eight_new_pictures_of_one_class_are_learnt_and_three_wait_for_more(learnt, capsys, kind):
    world = learnt(kind, "data.calibration=0.2")
    world.add("north", "red", 8)
    world.add("north", "green", 3)

    assert world.extend()["left_out"] == {"images": 83, "left_out": 3}
    assert world.counts() == {"red": 44, "green": 36} and "Waiting: 3." in capsys.readouterr().err
    world.add("north", "green", 2)
    assert world.extend()["left_out"] == {"images": 85, "left_out": 0}
    world.assert_has()


@pytest.mark.parametrize("method", [(), ("method.name=lwf", "method.head=gaussian", "training.rounds=1")])
def test_a_site_that_is_away_is_listed_and_catches_up(learnt, method):
    world = learnt("deployed", *method).fill(6, ["blue"])

    assert world.extend(sites=["north", "south"])["absent"] == ["west"]
    assert world.counts()["blue"] == 12
    assert world.extend()["absent"] == []
    world.assert_has()


def test_a_site_that_trained_but_missed_the_sums_catches_up(tmp_path):
    world = World(tmp_path, "deployed", "method.name=lwf", "method.head=gaussian", "training.rounds=1").fill(6)
    world.fault = lambda site: site == "west" and world.audit("west")[-1].get("exchange") == "moments"

    assert world.train()["absent"] == ["west"]
    world.fault = lambda site: False
    world.extend()

    world.assert_has()


@pytest.mark.parametrize("kind", KINDS)
def test_with_nothing_to_do_extend_changes_no_file_and_spends_no_undo(learnt, kind):
    world = learnt(kind)
    first = content(world.run)
    world.add("north", "blue", 9)
    world.add("south", "blue", 9)
    world.extend()
    before = content(world.run)

    assert world.extend() == support.results(world.run)

    assert content(world.run) == before
    undo(world.run)
    assert content(world.run) == first
    world.extend()
    world.assert_has()


def test_pictures_that_only_wait_are_reported_without_a_task_or_a_spent_undo(learnt):
    world = learnt("folders")
    classes.rename(world.run, "red", "rot")
    world.add("north", "green", 2)

    results = world.extend()

    assert (len(results["tasks"]), results["left_out"]["left_out"]) == (1, 2)
    verify(world.run)
    undo(world.run)
    assert "red" in world.counts()


def test_extend_decodes_only_the_new_pictures_and_those_that_it_scores_on(learnt, monkeypatch):
    world = learnt("deployed", "data.holdout=0.25")
    held_out = {each.path for each in world.waiting()}
    decoded, decode = [], folders.decode
    monkeypatch.setattr(folders, "decode", lambda path, *rest: decoded.append(path) or decode(path, *rest))

    world.extend()
    assert decoded == []
    new = {each.path for each in world.add("north", "red", 12)}
    world.extend()

    assert held_out and sorted(decoded) == sorted(new | held_out)


def test_corrections_follow_a_merge_and_take_pictures_out_of_a_dropped_class(tmp_path):
    world = World(tmp_path, "shared", "method.minimum_count=1").fill(4, ["red", "green", "blue", "pink"])
    world.train()
    classes.merge(world.run, "blue", ["pink"], world.backbone)
    classes.drop(world.run, "green", world.backbone)
    assert len(world.extend()["tasks"]) == 1

    world.correct([*world.of("north", "pink")[:2], *world.of("north", "green")[:3]], "red")
    world.extend()

    now = {"pink": "blue", "green": "green (dropped)"}
    world.assert_has(names=[now.get(each.name, each.name) for each in world.pictures])
    assert load_model(world.run, backbone=world.backbone).classes == ["blue", "red"]


def test_under_a_backbone_that_trains_extend_names_the_corrections_that_it_cannot_follow(config, tmp_path, capsys):
    world = World(tmp_path, "shared").fill(4, ["red", "green", "blue", "pink"])
    tasks = "tasks.classes=[[red,green],[blue,pink]]"
    support.train(
        config, world.run, "method.name=can-plus", "method.minimum_count=1", f"data.path={tmp_path}/data", tasks
    )
    world.correct(world.of("north", "red")[:2], "green")
    world.correct(world.of("north", "blue")[:3], "pink")

    support.extend(world.run, "report.html=true")

    assert "cannot follow 2 of the corrections" in capsys.readouterr().err
    assert world.counts() == {"red": 12, "green": 12, "blue": 9, "pink": 15}
    world.add("north", "cyan", 12)
    assert support.extend(world.run)["tasks"][-1] == ["cyan"]


def test_a_new_backbone_sums_what_the_sites_still_have_and_names_the_classes_that_are_lost(learnt, capsys):
    world = learnt().fill(6, ["blue", "pink"])
    world.extend()
    world.erase(world.of("north", "red")[:1], delete=False)
    for each in [each for each in world.pictures if each.name == "pink"]:
        world.pictures.remove(each)
        each.path.unlink()
    quarters, world.backbone = world.backbone, world.backbone.replace("quarters", "mean_colour")
    capsys.readouterr()

    world.extend("data.image_size=16")

    said = capsys.readouterr().err
    assert said.index("These classes are lost, for want of images: 'pink'") < said.index("Task 3/3")
    assert world.counts() == {"red": 35, "green": 36, "blue": 18} and world.history()[-1]["kind"] == "backbone"
    model = load_model(world.run, backbone=world.backbone)
    assert (model.model.width, model.image_size) == (3, 16)
    assert [name for name, _ in model.predict(support.pictures("blue", 2))] == ["blue"] * 2
    assert load_model(world.run / "tasks/2", backbone=quarters).model.width == 12
    assert len(world.extend()["tasks"]) == 3
    verify(world.run)


def test_only_a_run_that_trains_nothing_takes_a_new_backbone(reference, tmp_path):
    with pytest.raises(InputError, match=r"cannot change model\.name"):
        support.extend(shutil.copytree(reference, tmp_path / "run"), "model.name=cnn6")


def test_a_site_with_swapped_folders_stays_out_until_they_are_right(tmp_path):
    world = World(tmp_path, "folders")
    for site in ("east", "north", "south"):
        for name in ("red", "green"):
            world.add(site, name, 12)
    red, green = world.add("west", "green", 12, colour="red"), world.add("west", "red", 12, colour="green")

    assert world.train()["absent"] == world.extend()["absent"] == ["west"]
    assert world.counts() == {"red": 36, "green": 36}
    world.correct(red, "red")
    world.correct(green, "green")

    assert world.extend()["absent"] == []
    world.assert_has()


def test_a_site_whose_sums_were_capped_is_not_amended(tmp_path, capsys):
    world = World(tmp_path, "folders", "federation.secure_sums=false", "data.calibration=0").fill(6)
    large = world.add("west", "red", 250)
    assert world.train()["defended"]["west"]["reduced"]
    world.erase(large[:10])

    assert len(world.extend()["tasks"]) == 1

    assert "10 pictures that are to be erased stay in the model" in capsys.readouterr().err
