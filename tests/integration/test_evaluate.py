import json
import shutil
from statistics import fmean

import numpy as np
import pytest

from can_flower import load_model
from can_flower.errors import InputError
from server_app.cli import main
from server_app.reports import evaluation
from server_app.runs.directory import RunDirectory
from server_app.runs.editions import edition_in
from server_app.training.folder_evaluator import judge_folder
from tests import support

STORED = support.ROOT / "tests/stored/format-1"
"""Its model tells green from red."""


@pytest.fixture
def evaluate(capsys):
    def call(*arguments):
        main._dispatch(["evaluate", *map(str, arguments)])
        out, err = capsys.readouterr()
        return json.loads(out) if "--json" in arguments else out, " ".join(err.split())

    return call


def write(folder, green="green", red="red"):
    """Four greens, and three reds among which a green was filed."""
    support.write_class(folder / green, support.pictures("green", 4, size=20))
    support.write_class(folder / red, [*support.pictures("red", 3), *support.pictures("green", 1, seed=1)])
    return folder


def files_of(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def test_a_stored_run_is_judged_and_nothing_is_written(evaluate, tmp_path):
    answers = load_model(STORED).predict(sorted(write(tmp_path).rglob("*.png")))
    support.write_class(tmp_path / "redd", support.pictures("red", 2))
    support.write_class(tmp_path / "zebra", support.pictures("blue", 1))
    (tmp_path / "red/broken.png").write_bytes(b"no picture")
    before = files_of(STORED) | files_of(tmp_path)

    summary, said = evaluate(STORED, tmp_path, "--json")

    assert (summary["images"], summary["accuracy"]) == (8, 87.5)
    assert summary["confusion"] == {"green": {"green": 4}, "red": {"green": 1, "red": 3}}
    assert summary["classes"]["green"] == {"images": 4, "recall": 100, "precision": 80}
    assert summary["confidence"] == pytest.approx(100 * fmean(probability for _, probability in answers))
    assert summary["unknown_classes"] == {"redd": 2, "zebra": 1} and "broken.png" in summary["skipped"][0]
    assert "'redd' (2 images; is it 'red'?), 'zebra' (1 image)" in said and "broken.png" in said
    assert files_of(STORED) | files_of(tmp_path) == before


def test_the_text_has_the_worst_first_and_names_stay_text(evaluate, tmp_path):
    support.write_class(write(tmp_path) / "\x1b[2J\nx", support.pictures("blue", 1))

    lines = [" ".join(line.split()) for line in evaluate(STORED, tmp_path)[0].splitlines()]

    assert lines[0] == "Accuracy 87.5% on 8 images, from 2 of the model's 2 classes."
    assert "1 25.0 red -> green" in lines and "1 [2J x" in lines
    assert lines[-2:] == ["4 75.0 100.0 red", "4 100.0 80.0 green"]


def test_a_long_table_is_cut_and_says_so(evaluate, tmp_path, monkeypatch):
    monkeypatch.setattr(evaluation, "CLASSES_SHOWN", 1)

    assert evaluate(STORED, write(tmp_path))[0].endswith("  red\n1 more in --json.\n")


def test_a_test_split_domains_an_npz_and_a_lone_model(evaluate, npz, tmp_path):
    support.write_folders(tmp_path / "split", ["green", "red"], train=1, test=3)
    for domain in ("day", "night"):
        write(tmp_path / "domains" / domain)
    shutil.copy(STORED / "model.safetensors", tmp_path)

    assert evaluate(tmp_path, tmp_path / "split", "--json")[0]["images"] == 6
    assert evaluate(tmp_path, tmp_path / "domains", "--domains", "--json")[0]["images"] == 16
    summary, _ = evaluate(tmp_path, npz, "--json")
    assert (summary["images"], summary["accuracy"], sum(summary["unknown_classes"].values())) == (20, 100, 40)
    with pytest.raises(InputError, match=r"holds green, red, so either level may be the classes.* --domains"):
        evaluate(tmp_path, tmp_path / "domains")


@pytest.mark.parametrize("place", ["", "tasks/1"])
def test_a_class_is_found_under_another_of_its_names(evaluate, tmp_path, place):
    run = RunDirectory.open(shutil.copytree(STORED, tmp_path / "run"))
    run.manifest.aliases = {"gren": "green", "red": "crimson"}  # The folder is behind on one, the model on the other.
    run.save_manifest()

    summary, _ = evaluate(run.path / place, write(tmp_path / "data", "gren", "crimson"), "--json")

    assert (summary["accuracy"], summary["unknown_classes"]) == (87.5, {})


def test_scoring_on_the_runs_own_unsplit_folder_is_warned_of(evaluate, config, tmp_path):
    support.train(
        config, tmp_path / "run", f"data.path={write(tmp_path / 'data')}", "method.name=joint", "tasks.count=1"
    )

    assert "not new to the model" in evaluate(tmp_path / "run", tmp_path / "data")[1]
    assert "not new to the model" not in evaluate(tmp_path / "run", write(tmp_path / "other"))[1]


@pytest.mark.parametrize("name", ["absent", "empty", "picture.png", "arrays.npz"])
def test_what_holds_no_labelled_images_is_named(evaluate, tmp_path, name):
    (tmp_path / "empty").mkdir()
    (tmp_path / "picture.png").touch()
    np.savez(tmp_path / "arrays.npz", other=[1])

    with pytest.raises(InputError, match=name):
        evaluate(STORED, tmp_path / name)


def test_a_folder_is_read_in_the_runs_groups_where_it_fits_them(config, tmp_path):
    for name in ("red", "green"):
        support.write_class(tmp_path / "plain" / name, support.pictures(name, 2, seed=9))
        for seed, person in enumerate(("ann", "bob")):
            support.write_class(tmp_path / "data" / person / name, support.pictures(name, 3, seed))
    run, settings = tmp_path / "run", ("data.group=top", "method.name=closed-form", "tasks.count=1")
    support.train(config, run, f"data.path={tmp_path}/data", "data.test_share=0", *settings)
    model, edition = load_model(run), edition_in(run)

    scored = [judge_folder(model, tmp_path / folder, edition, {})["images"] for folder in ("data", "plain")]

    assert scored == [12, 4]
