"""One class under several spellings: across sites, in test images, at ``extend`` and in ``evaluate``."""

# ruff: noqa: RUF001

import shlex

import pytest

from can_flower import load_model
from can_flower.data import class_names
from can_flower.errors import InputError
from can_flower.privacy import noise
from can_flower.storage.edition import Edition
from server_app.training.folder_evaluator import judge_folder
from tests import support
from tests.support.heads import class_counts
from tests.support.trust import CLOSED_FORM, Sites

HEAD = ("method.name=closed-form", "method.descriptor=features", "method.minimum_count=1", "tasks.count=1")
COLOURS = ["red", "green", "blue"]


def write(root, labels, split="train", seed=0):
    """The first label has red pictures, the second green ones, and the third blue ones."""
    for label, colour in zip(labels, COLOURS, strict=False):
        support.write_class(root / split / label, support.pictures(colour, 6, seed))
    return root


def two_sites(root, north, south, tested):
    write(root / "north", north)
    write(root / "south", south, seed=1)
    write(root / "south", tested, "test", seed=2)
    return *HEAD, f"data.path={root}", "data.site_folders=true"


@pytest.mark.parametrize(
    ("plain", "other", "tested"),
    [
        (["1", "2", "3"], ["1.0", "2.0", "3.0"], ["１", "2.00", "3"]),
        (["cat", "dog", "sea lion"], ["cat.", "Dog", "sea_lion"], ["CAT", "dog\x7f", "Sea-Lion"]),
    ],
)
def test_sites_that_spell_differently_train_the_model_of_sites_that_agree(
    config, tmp_path, capsys, plain, other, tested
):
    support.train(config, tmp_path / "agree", *two_sites(tmp_path / "clean", plain, plain, plain))
    capsys.readouterr()

    results = support.train(config, tmp_path / "differ", *two_sites(tmp_path / "dirty", other, plain, tested))

    assert (results["tasks"], results["accuracy"]) == ([plain], [[100]])
    assert results["evaluation"]["images"] == 18
    assert support.weights(tmp_path / "differ") == support.weights(tmp_path / "agree")
    said = capsys.readouterr().err
    assert f"{other[1]!r} as {plain[1]!r}" in said and f"Classes to learn (3): {str(plain)[1:-1]}" in said


@pytest.mark.parametrize("private", [[], ["privacy.epsilon=100", "tasks.classes=[[dog,cat]]", "tasks.count=null"]])
def test_a_deployed_site_finds_the_runs_classes_in_its_own_spelling(config, tmp_path, monkeypatch, private):
    monkeypatch.setattr(noise, "discrete_gaussian", support.no_noise)
    write(tmp_path / "north/data", ["Dog"])
    write(tmp_path / "south/data", ["dog", "cat"], seed=1)
    sites = Sites(tmp_path, ["north", "south"])
    settings = [each for each in CLOSED_FORM if not (private and each.startswith("tasks"))]

    support.train(config, tmp_path / "run", *settings, *private, "federation.sites=2", "data.holdout=0", grid=sites)

    assert sorted(load_model(tmp_path / "run").classes) == ["cat", "dog"]
    assert class_counts(tmp_path / "run")["dog"] == 12


@pytest.mark.parametrize(("north", "south"), [("elephant", "elefant"), ("grey heron", "gray heron")])
def test_near_twins_are_named_before_training_and_the_remedy_joins_them(config, tmp_path, capsys, north, south):
    settings = two_sites(tmp_path / "sites", [north, "owl"], [south, "owl"], [north, "owl"])
    support.train(config, tmp_path / "apart", *settings)
    (warning,) = [line for line in capsys.readouterr().err.partition("Task 1/1")[0].splitlines() if "alike" in line]

    results = support.train(config, tmp_path / "one", *settings, shlex.split(warning.rpartition(": ")[2])[0])

    assert (results["tasks"], results["accuracy"]) == ([[south, "owl"]], [[100]])
    assert "alike" not in capsys.readouterr().err


def test_extend_and_evaluate_find_a_class_by_any_spelling_and_it_keeps_its_name(config, tmp_path):
    run = tmp_path / "run"
    support.train(config, run, *HEAD, f"data.path={write(tmp_path / 'old', ['Robin.', '2.0'])}")
    new = write(tmp_path / "new", ["robin", "2", "Jay"], seed=1)

    results = support.extend(run, f"data.path={new}", "tasks.classes=[[ROBIN,2,jay]]")

    assert results["tasks"] == [["2.0", "Robin."], ["Robin.", "2.0", "jay"]]
    summary = judge_folder(
        load_model(run), write(tmp_path / "t", ["ｒｏｂｉｎ", "2", "JAY"], "test", 2), Edition(time=""), {}
    )
    assert (summary["images"], summary["accuracy"], summary["unknown_classes"]) == (18, 100, {})
    with pytest.raises(InputError, match=r"one class of 'jay' and '2\.0', but the model has both"):
        support.extend(run, "data.spellings=[[jay,2.0]]")


def test_a_run_that_learnt_two_spellings_apart_goes_on_with_both(config, tmp_path, monkeypatch):
    data = write(tmp_path / "data", ["1", "1.0", "2"])
    with monkeypatch.context() as literally:  # As releases did before there was a rule.
        literally.setattr(class_names, "key", str)
        with support.interrupt(literally):
            support.train(config, tmp_path / "run", *HEAD[:-1], f"data.path={data}", "tasks.count=3")

    support.resume(tmp_path / "run")

    assert class_counts(tmp_path / "run") == {"1": 6, "1.0": 6, "2": 6}


def test_letters_of_both_cases_are_classes_of_their_own(config, tmp_path, capsys):
    results = support.train(config, tmp_path / "run", *HEAD, f"data.path={write(tmp_path / 'data', ['a', 'A', 'b'])}")

    assert results["tasks"] == [["A", "a", "b"]]
    assert "alike" not in capsys.readouterr().err
