import shutil

import pytest

from can_flower import load_model
from can_flower.errors import InputError
from tests import support

FIXTURES = support.ROOT / "tests" / "stored"


def test_more_of_an_old_class_keeps_its_label_and_counts(config, tmp_path):
    support.write_folders(tmp_path / "old", ["red", "green"])
    support.write_folders(tmp_path / "new", ["blue", "red"], train=7, seed=5)
    support.train(config, tmp_path / "run", f"data.path={tmp_path}/old", "tasks.count=1")

    results = support.extend(tmp_path / "run", f"data.path={tmp_path}/new", "federation.sites=4")

    assert load_model(tmp_path / "run").classes == ["green", "red", "blue"]
    assert support.rounds(tmp_path / "run")[-1]["examples"] == 14
    assert None not in results["accuracy"][1]


def test_in_the_same_folder_only_classes_with_new_images_are_learnt(config, tmp_path):
    support.write_folders(tmp_path / "data", ["red", "green"])
    support.train(config, tmp_path / "run", f"data.path={tmp_path}/data", "tasks.count=1", "method.name=lwf")
    support.write_folders(tmp_path / "data", ["red", "blue"], seed=5)

    assert support.extend(tmp_path / "run")["tasks"] == [["green", "red"], ["blue", "red"]]


def test_the_same_source_offers_only_what_is_left(config, reference, tmp_path):
    support.train(config, tmp_path, "data.classes=4", "tasks.count=2")

    support.extend(tmp_path, "data.classes=2")

    assert support.weights(tmp_path) == support.weights(reference)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.image_size=16", "cannot change data.image_size"),
        ("method.name=lwf", "cannot change method.name"),
        ("data.path=/no/such", "not a folder"),
        ("data.spellings=[[red,blue]]", "one class of 'red' and 'blue'"),
    ],
)
def test_a_refused_extension_leaves_the_run_as_it_was(reference, tmp_path, override, message):
    def content(run):
        return {path.relative_to(run): path.read_bytes() for path in run.rglob("*.*") if path.name != ".lock"}

    shutil.copytree(reference, tmp_path / "run")

    with pytest.raises(InputError, match=message):
        support.extend(tmp_path / "run", override)

    assert content(tmp_path / "run") == content(reference)


@pytest.mark.parametrize("stored", sorted(FIXTURES.glob("format-*")), ids=lambda path: path.name)
def test_a_stored_run_opens_predicts_and_extends(stored, tmp_path):
    """Never write these fixtures again: they stand for runs that users already have."""
    run = shutil.copytree(stored, tmp_path / "run")
    before = support.results(run)

    answers = load_model(run).predict([support.pictures(name, 1, seed=9)[0] for name in ("red", "green")])
    assert [name for name, _ in answers] == ["red", "green"]
    assert support.resume(run).items() >= before.items()

    after = support.extend(run, f"data.path={support.write_folders(tmp_path / 'new', ['blue', 'pink'])}")
    assert load_model(run).classes == ["green", "red", "blue", "pink"]
    assert after["accuracy"][0] == before["accuracy"][0]
    assert after["experts"][0] == before["experts"][0]


def test_a_sites_stored_cache_is_trained_on_after_an_upgrade(tmp_path):
    """Never write this fixture again either. Each of its three sites kept four images."""
    run = shutil.copytree(FIXTURES / "site-state-1", tmp_path / "run")

    support.extend(run, f"data.path={support.write_folders(tmp_path / 'new', ['blue', 'pink'])}")

    assert support.rounds(run)[-1]["examples"] == 40 + 3 * 4


@pytest.mark.parametrize(("names", "comparable"), [(["blue"], True), (["blue", "red"], False)])
def test_forgetting_compares_a_task_on_the_same_test_images(config, tmp_path, names, comparable):
    support.write_folders(tmp_path / "old", ["red", "green"])
    support.write_folders(tmp_path / "new", names, seed=5)
    support.train(config, tmp_path / "run", f"data.path={tmp_path}/old", "tasks.count=1", "method.name=finetune")

    results = support.extend(tmp_path / "run", f"data.path={tmp_path}/new")

    (before,), (after, _) = results["accuracy"]
    assert results["forgetting"] == (before - after if comparable else None)
