import json
import shutil

import numpy as np
import pytest
import torch

from can_flower import load_model
from can_flower.storage.model_file import read_model
from server_app.editing.names import redirect_folders
from server_app.runs.directory import RunDirectory
from server_app.runs.state import Manifest, Stage
from server_app.settings.reading import load_settings
from tests import support
from tests.integration.editing.common import CLOSED, assert_same_head, content, head

STORED = support.ROOT / "tests" / "stored"


def answers(run, *colours):
    return [name for name, _ in load_model(run).predict([support.pictures(each, 1, seed=9)[0] for each in colours])]


def test_rename_changes_only_names_and_does_so_everywhere(reference, tmp_path, command):
    run = shutil.copytree(reference, tmp_path / "run")
    before, (description, weights) = support.results(run), read_model(run / "model.safetensors")
    old, *others = description["classes"]

    command("classes", run, "rename", old, "<cafe\u0301>")

    assert command("classes", run).splitlines() == ["<café>", *others]
    renamed, same_weights = read_model(run / "model.safetensors")
    assert {key for key in description if description[key] != renamed[key]} == {"checksum", "classes"}
    torch.testing.assert_close(same_weights, weights, rtol=0, atol=0)
    assert load_model(run / "tasks/1").classes[0] == "<café>"
    after = support.results(run)
    assert after.pop("mends") == [{"change": "rename", "classes": [old, "<café>"], "after_task": 3}]
    assert after == json.loads(json.dumps(before).replace(f'"{old}"', '"<café>"'))
    assert "<café>" in after["evaluation"]["classes"]
    assert "&lt;café&gt;" in (run / "report.html").read_text()
    command("verify", run)


def test_a_later_folder_under_any_old_name_finds_its_class(run, tmp_path, command):
    for old, new in [("red", "rot"), ("rot", "rouge"), ("green", "Green"), ("blue", "bleu"), ("bleu", "blue")]:
        command("classes", run, "rename", old, new)
    support.write_folders(tmp_path / "new", ["red", "rot", "green", "blue"], train=3, seed=5)

    results = support.extend(run, f"data.path={tmp_path}/new", "tasks.classes=[[red,rot,green,blue]]")

    assert RunDirectory.open(run).manifest.aliases == {"red": "rouge", "rot": "rouge", "green": "Green", "bleu": "blue"}
    assert RunDirectory.open(run).manifest.stages[0].settings.tasks.classes == [["rouge", "Green"], ["blue", "pink"]]
    assert results["tasks"][-1] == ["rouge", "Green", "blue"] and None not in results["accuracy"][-1]
    assert load_model(run).classes == ["rouge", "Green", "blue", "pink"]


def test_a_renamed_or_dropped_class_is_not_learnt_again_from_the_same_images(run, command):
    command("classes", run, "rename", "red", "rot")
    command("classes", run, "drop", "blue")

    assert support.extend(run)["tasks"][-1] == ["cyan", "yellow"]
    assert load_model(run).classes == ["rot", "green", "pink", "cyan", "yellow"]


def test_a_present_name_wins_over_an_old_one_with_a_warning(run, command):
    command("classes", run, "rename", "red", "rot")

    assert "no longer find 'rot'" in command("classes", run, "rename", "pink", "red")
    assert RunDirectory.open(run).manifest.aliases == {"pink": "red"}


def test_a_folder_finds_its_class_by_another_spelling_of_an_old_name(run, tmp_path, command):
    command("classes", run, "rename", "RED", "rot")
    data = support.write_folders(tmp_path / "new", ["Red"], train=2, test=1)

    assert support.extend(run, f"data.path={data}")["tasks"][-1] == ["rot"]


@pytest.mark.parametrize("folder", ["pink (dropped)", "Pink (Dropped)"])
def test_a_folder_with_the_name_of_a_retired_label_is_refused(run, tmp_path, command, folder):
    command("classes", run, "drop", "pink")
    before, data = content(run), support.write_folders(tmp_path / "new", [folder], train=2, test=1)

    assert "has left" in command("extend", run, f"data.path={data}", "--runtime", "in-process", code=2)
    assert content(run) == before


def test_checksums_of_merged_classes_add_up_within_a_place_site_and_domain(tmp_path):
    plain = load_settings("demo", [], tmp_path)
    layout = ["data.path=sites", "data.site_folders=true", "data.domains=true", "tasks.count=null"]
    stages = [
        Stage(settings=plain, fingerprints={"a": 1, "c/b": 2}),
        Stage(settings=plain, fingerprints={"b": 4}),
        Stage(settings=load_settings("demo", layout, tmp_path), fingerprints={"n/x/a": 8, "n/x/b": 16, "b/b/b": 32}),
    ]

    redirect_folders(manifest := Manifest(stages=stages), {"b": "a"})

    summed = [stage.fingerprints for stage in manifest.stages]
    assert summed == [{"a": 1, "c/b": 2}, {"a": 5}, {"n/x/a": 24, "b/b/a": 32}]


@pytest.mark.parametrize("shares", ["true", "false"])
def test_merge_gives_the_model_of_a_run_on_merged_folders(config, tmp_path, command, shares):
    apart = support.write_folders(tmp_path / "apart", ["red", "green", "blue", "pink"], train=12, test=2)
    for split, count, seed in [("train", 12, 0), ("test", 2, 100)]:
        pooled = np.concatenate([support.pictures(name, count, seed) for name in ("pink", "red", "blue")])
        support.write_class(tmp_path / "merged" / split / "pink", pooled)
    support.write_folders(tmp_path / "merged", ["green"], train=12, test=2)
    run, other, options = tmp_path / "run", tmp_path / "other", (*CLOSED, f"method.keep_shares={shares}")
    support.train(config, run, *options, f"data.path={apart}", "tasks.classes=[[red,green],[blue],[pink]]")
    support.train(config, other, *options, f"data.path={tmp_path}/merged", "tasks.count=1")

    command("classes", run, "merge", "pink", "red", "blue")

    assert_same_head(run, other)
    later = support.write_folders(tmp_path / "later", ["blue", "cyan"], train=6, test=2, seed=3)
    shutil.copytree(later, same := tmp_path / "same")
    for split in ("train", "test"):
        (same / split / "blue").rename(same / split / "pink")
    assert support.extend(run, f"data.path={later}")["final_accuracy"] == 100
    support.extend(other, f"data.path={same}")
    assert_same_head(run, other)


def test_figures_of_the_model_before_a_mend_do_not_pass_for_current(run, command):
    before = support.results(run)
    command("report", run)

    command("classes", run, "merge", "red", "pink")

    after = support.results(run)
    assert after["accuracy"] == [before["accuracy"][0], [None, None]]
    assert {after[key] for key in after if key.startswith("final_")} == {None} == {after["average_accuracy"]}
    assert before["evaluation"] and before["sites"] and (after["evaluation"], after["sites"]) == (None, {})
    assert after["mends"][0]["accuracy_before"] == before["final_accuracy"] == 100
    assert 'id="final"' not in (run / "report.html").read_text()


def test_without_shares_drop_leaves_the_other_classes_as_they_were(tmp_path, config, command):
    support.train(config, tmp_path, *CLOSED, "tasks.classes=[[red,green],[blue]]")
    before = head(tmp_path)

    assert "keeps its scatter" in command("classes", tmp_path, "drop", "green")

    del before["green"]
    torch.testing.assert_close(head(tmp_path), before, rtol=1e-3, atol=1e-2)


def test_a_dropped_name_can_be_taught_anew(run, tmp_path, command):
    command("classes", run, "drop", "red")
    support.write_class(tmp_path / "new/train/red", support.pictures("yellow", 12))

    support.extend(run, f"data.path={tmp_path}/new")

    assert answers(run, "yellow", "green") == ["red", "green"]
    command("classes", run, "drop", "red")
    assert RunDirectory.open(run).retired == ["red (dropped)", "red (dropped, 2)"]
    assert load_model(run).classes == ["green", "blue", "pink"]


def test_a_stored_run_that_trains_is_mended_extended_and_undone(tmp_path, command):
    run = shutil.copytree(STORED / "format-1", tmp_path / "run")
    before = content(run)

    command("classes", run, "drop", "green")
    assert answers(run, "green") == ["red"]
    command("undo", run)
    assert content(run) == before

    assert "backbone" in command("classes", run, "merge", "red", "green")
    support.extend(run, f"data.path={support.write_folders(tmp_path / 'new', ['blue', 'green'], train=15)}")
    assert load_model(run).classes == ["red", "blue"]
    assert answers(run, "green", "blue") == ["red", "blue"]
    command("verify", run)


def test_a_trained_head_is_renamed_but_not_merged(tmp_path, command):
    run = shutil.copytree(STORED / "site-state-1", tmp_path / "run")

    assert "method.head=gaussian" in command("classes", run, "merge", "red", "green", code=2)
    command("classes", run, "rename", "--", "red", "-red")

    assert load_model(run).classes == ["green", "-red"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (["rename", "rde", "x"], "The nearest is 'red'"),
        (["rename", "red", "Green"], "'green' already"),
        (["rename", "red", "red"], "already"),
        (["rename", "red", ""], "empty"),
        (["rename", "red", "x "], "space"),
        (["rename", "red", "a\nb"], "control"),
        (["rename", "red", "caf\udce9"], "control"),
        (["rename", "red", "dark", "red"], "Quote"),
        (["rename", "red", "x", "--backbone", "a.py:f"], "Only merge and drop"),
        (["merge", "red"], "merge NAME OTHER"),
        (["merge", "red", "blue", "red"], "'red' twice"),
        (["drop", "red", "--backbone", "a.py:f"], "needs no backbone"),
        (["remove", "red"], "drop NAME"),
    ],
)
def test_a_refused_mend_changes_nothing(run, closed, command, change, message):
    assert message in command("classes", run, *change, code=2)
    assert content(run) == content(closed)


def test_the_last_class_cannot_be_dropped(run, command):
    command("classes", run, "merge", "red", "green", "blue", "pink")

    assert "only class" in command("classes", run, "drop", "red", code=2)
    assert "It is now 'red'" in command("classes", run, "drop", "blue", code=2)


def test_a_backbone_that_is_code_runs_only_if_it_is_named(config, tmp_path, command):
    (tmp_path / "own.py").write_text("from torch import nn\ndef build():\n    return nn.Flatten()\n")
    run, backbone = tmp_path / "run", f"{tmp_path}/own.py:build"
    support.train(config, run, *CLOSED, f"model.name={backbone}", "tasks.classes=[[red,green,blue]]")

    command("classes", run, "rename", "red", "rot")
    refusal = command("classes", run, "drop", "blue", code=2)
    assert backbone in refusal and "Add --backbone" in refusal
    command("classes", run, "drop", "blue", "--backbone", backbone)

    assert load_model(run, backbone=backbone).classes == ["rot", "green"]


def test_merged_classes_are_not_learnt_again_from_the_same_images(run, command):
    command("classes", run, "merge", "pink", "red")

    assert support.extend(run)["tasks"][-1] == ["cyan", "yellow"]


def test_a_task_left_with_no_class_costs_a_later_extend_no_figure(run, command):
    command("classes", run, "drop", "red")
    command("classes", run, "drop", "green")
    command("report", run)
    assert "A mend has changed the model" in (run / "report.html").read_text()

    said = command("extend", run, "--runtime", "in-process")

    results = support.results(run)
    assert "Warning" not in said and "on all 4 classes" in said
    assert results["accuracy"][-1] == [None, 100, 100] and results["final_accuracy"] == 100
    assert list(results["evaluation"]["classes"]) == ["blue", "pink", "cyan", "yellow"]
