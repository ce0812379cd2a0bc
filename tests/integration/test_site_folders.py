"""Simulated sites with folders of their own, and what each gains."""

import shutil

import pytest
from safetensors.torch import load

from can_flower.errors import InputError
from server_app.runs.directory import RunDirectory
from server_app.training.trainer import Trainer
from tests import support
from tests.support.grids import Hosts

HELD = {"north": ["red", "green"], "são tomé": ["blue", "green"], "west": ["pink"]}


@pytest.fixture
def sites(tmp_path):
    """Each site is tested on a class that it lacks too, but ``west`` has no test images."""
    for seed, (site, names) in enumerate(HELD.items()):
        support.write_folders(tmp_path / "sites" / site, names, train=10, test=0 if site == "west" else 3, seed=seed)
    support.write_class(tmp_path / "sites/north/test/blue", support.pictures("blue", 2, seed=7))
    support.write_class(tmp_path / "sites/são tomé/test/pink", support.pictures("pink", 6, seed=7))
    return f"data.path={tmp_path}/sites", "data.site_folders=true", "federation.sites=9", "tasks.count=1"


def counts_in(run):
    directory = RunDirectory.open(run)
    return load(directory.bundle(directory.checkpoint.bundles["gaussians"]).data)["counts"].tolist()


def test_each_folder_is_a_site_with_its_own_images(config, sites, tmp_path):
    results = support.train(config, tmp_path / "run", *sites, "method.name=finetune")

    assert {(*line["sites"], line["examples"]) for line in support.rounds(tmp_path / "run")} == {(*HELD, 50)}
    assert results["evaluation"]["images"] == 8 + 12 and results["sites"]["west"] == {"accuracy": None, "alone": None}
    north, south = (results["sites"][site]["accuracy"] for site in ("north", "são tomé"))
    assert results["final_accuracy"] == pytest.approx((8 * north + 12 * south) / 20)


def test_alone_a_site_misses_the_classes_that_it_lacks_also_after_an_extension(config, sites, tmp_path):
    run = tmp_path / "run"
    results = support.train(config, run, *sites, "method.name=closed-form", "report.alone=true")

    assert results["sites"]["north"] == {"accuracy": 100, "alone": 100 * 6 / 8}
    assert results["sites"]["são tomé"] == {"accuracy": 100, "alone": 100 * 6 / 12}

    support.write_folders(tmp_path / "later/north", ["yellow"], train=10, test=2)
    results = support.extend(run, f"data.path={tmp_path}/later")

    assert results["sites"]["north"] == {"accuracy": 100, "alone": 100 * 8 / 10}
    assert not (run / "cache").exists()


def test_one_site_alone_is_the_whole_federation(config, tmp_path):
    results = support.train(config, tmp_path, "federation.sites=1", "report.alone=true", "method.name=lwf")

    assert results["sites"] == {"site-1": dict.fromkeys(("accuracy", "alone"), results["final_accuracy"])}


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("data.path={root}/sites/north", "has (train|test)/ at its top"),
        ("data.path={root}/sites/north/train/red", "has no folders"),
        ("data.path={root}/none", "is not one"),
        ("data.holdout=0.2", "report.alone scores on test images"),
    ],
)
def test_what_cannot_work_is_refused(config, sites, tmp_path, override, message):
    given = dict(each.split("=") for each in [*sites, "report.alone=true", override.format(root=tmp_path)])

    with pytest.raises(InputError, match=message):
        support.train(config, tmp_path / "run", *map("=".join, given.items()))


def test_deployed_sites_learn_no_image_twice(config, tmp_path):
    hosts, run = Hosts(tmp_path, ["north", "south"]), tmp_path / "run"
    overrides = ["data.source=folders", "data.path=null", "federation.sites=2", "data.holdout=0", "tasks.count=1"]
    support.write_class(tmp_path / "north/data/train/yellow", support.pictures("yellow", 3))
    support.train(config, run, *overrides, "method.name=closed-form", grid=hosts)
    assert counts_in(run) == [16, 16, 16, 16, 0]  # Blue, green, pink and red, and three yellow ones that are too few.

    support.write_class(tmp_path / "north/data/train/yellow/more", support.pictures("yellow", 3, seed=1))
    support.write_class(tmp_path / "south/data/train/red/more", support.pictures("red", 5, seed=1))
    (tmp_path / "south/data/train/blue/000.png").rename(tmp_path / "south/data/train/blue/moved.png")

    assert support.extend(run, grid=hosts)["tasks"][-1] == ["red", "yellow"]
    assert counts_in(run) == [16, 16, 16, 21, 6]
    assert len(support.extend(run, grid=hosts)["tasks"]) == 2
    with pytest.raises(InputError, match="'red', and no site has images of it that are left"):
        support.extend(run, "tasks.classes=[[red]]", grid=hosts)


@pytest.mark.parametrize("own_folders", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda blue: blue.rename(blue.with_name("blues")), "'blue' is gone since the run began. Is it now 'blues'"),
        (lambda blue: (blue / "000.png").unlink(), "The images of '(são tomé/)?blue' have changed"),
    ],
)
def test_resume_names_a_change_to_the_images(config, sites, tmp_path, monkeypatch, own_folders, change, message):
    folder, run = tmp_path / "sites/são tomé", tmp_path / "run"
    data = sites[:2] if own_folders else [f"data.path={folder}"]
    with support.interrupt(monkeypatch):
        support.train(config, run, *data, "tasks.classes=[[green],[blue]]", "method.name=finetune")
    shutil.rmtree(folder / "train/green")  # Its task is finished.
    kept = shutil.copytree(folder / "train", tmp_path / "kept")
    change(folder / "train/blue")

    with pytest.raises(InputError, match=message):
        support.resume(run)

    shutil.rmtree(folder / "train")
    kept.rename(folder / "train")
    support.resume(run)

    assert support.results(run)["tasks"] == [["green"], ["blue"]]
    assert [(line["task"], line["round"]) for line in support.rounds(run)] == [(1, 1), (1, 2), (2, 1), (2, 2)]


def test_a_run_that_is_stopped_while_a_site_trains_alone_resumes_there(config, sites, tmp_path, monkeypatch):
    learnt, proceed = [], Trainer.learn

    def learn(trainer, task, title, *score):
        learnt.append(title)
        if len(learnt) == 2:
            raise KeyboardInterrupt
        proceed(trainer, task, title, *score)

    monkeypatch.setattr(Trainer, "learn", learn)
    overrides = [*sites[:2], "tasks.classes=[[red],[green,pink]]", "method.name=closed-form", "report.alone=true"]
    with pytest.raises(KeyboardInterrupt):
        support.train(config, tmp_path / "run", *overrides)

    assert support.resume(tmp_path / "run")["sites"]["north"]["alone"] == 100
    alone = [*(f"north alone, task {each}/2" for each in (1, 2, 2)), "são tomé alone, task 1/1"]
    assert learnt == [*alone, "Task 1/2", "Task 2/2"]
