"""Tasks that are domains, the second figures, and the layouts in which data sets are distributed."""

import shutil

import numpy as np
import pytest
import torch

from can_flower import load_model
from can_flower.config import DataSettings
from can_flower.data import discovery, sources
from can_flower.data.tasks import Task
from can_flower.errors import InputError
from can_flower.evaluation.scoring import CellFeatures, score
from client_app.site.check import check_folder
from server_app.training.evaluator import accuracies_of
from server_app.training.trainer import Trainer
from tests import support
from tests.support.grids import Hosts


def write_domain(folder, names, count=30, seed=0):
    for name in names:
        support.write_class(folder / name, support.pictures(name, count, seed))


def names_in(root, split, **changes):
    listing = discovery.find_split(root, split, DataSettings(source="folders", domains=True, **changes))
    return {path.relative_to(root).as_posix() for paths in listing.files.values() for path in paths}


def test_the_figures_by_task_given_the_task_and_within_the_top_two():
    task = Task([["a", "b"], ["b", "c"]], [["day"], ["night"]])
    logits = {
        ("day", "a"): torch.tensor([[3.0, 2, 1], [2, 1, 3]]),  # Right; and second, but first within its task.
        ("night", "b"): torch.tensor([[3.0, 1, 2], [1, 3, 2], [1, 3, 2]]),  # Last; and twice right.
    }

    def tally(logits, task, top_k):
        cells = {cell: CellFeatures(each, 0) for cell, each in logits.items()}
        return score(cells, torch.nn.Identity(), torch.nn.Softmax(1), task, top_k).tally

    assert accuracies_of(tally(logits, task, 2)) == ([50, pytest.approx(200 / 3)], 60, 80, 80)
    assert accuracies_of(tally({("day", "a"): logits["day", "a"]}, task, 9)) == ([50, None], None, None, None)


def test_the_seeded_split_is_a_partition_that_outlasts_new_files(tmp_path):
    write_domain(tmp_path / "day", ["red"], count=200)
    write_domain(tmp_path / "night/images", ["red"], count=1)
    train, test = (names_in(tmp_path, split) for split in ("train", "test"))

    support.write_class(tmp_path / "day/red/more", support.pictures("red", 20))

    assert not train & test and len(train | test) == 201 and "night/images/red/000.png" in train
    assert 25 < len(test) < 55  # A fifth of 200, with a deviation of 6.
    assert test < names_in(tmp_path, "test") and train < names_in(tmp_path, "train")
    assert not test <= names_in(tmp_path, "test", split_seed=1)


def test_each_task_trains_and_is_scored_on_its_own_domain(config, tmp_path):
    support.write_folders(tmp_path / "data/day", ["red", "green"], train=20)
    for name, looks in [("red", "green"), ("green", "red")]:  # At night the two have swapped colours.
        for split, count in [("train", 40), ("test", 15)]:
            support.write_class(tmp_path / "data/night" / split / name, support.pictures(looks, count, count))
    overrides = ["method.name=finetune", "training.rounds=8", "federation.dirichlet=null", "data.domains=true"]

    results = support.train(config, tmp_path / "run", f"data.path={tmp_path}/data", *overrides)

    assert (results["tasks"], results["domains"]) == ([["green", "red"]] * 2, [["day"], ["night"]])
    assert {(line["task"], line["examples"]) for line in support.rounds(tmp_path / "run")} == {(1, 40), (2, 80)}
    assert results["accuracy"] == [[100], [0, 100]]
    assert (results["final_accuracy"], results["final_top_k_accuracy"]) == (75, 100)  # 30 of 40.


def test_can_budgets_every_old_domain_and_a_new_one_can_come_later(config, tmp_path):
    for seed, domain in enumerate(["dawn", "day", "night"]):
        write_domain(tmp_path / "all" / domain, ["red", "green"], seed=seed)
    shutil.copytree(tmp_path / "all", tmp_path / "some", ignore=shutil.ignore_patterns("night"))
    whole = support.train(config, tmp_path / "whole", f"data.path={tmp_path}/all", "data.domains=true")
    support.train(config, tmp_path / "parts", f"data.path={tmp_path}/some", "data.domains=true")
    shutil.copytree(tmp_path / "all/night", tmp_path / "some/night")

    parts = support.extend(tmp_path / "parts")

    assert all(len(budgets) == 2 and min(budgets) > 0 for budgets in whole["budgets"][2].values())
    assert support.weights(tmp_path / "parts") == support.weights(tmp_path / "whole")
    assert parts["accuracy"] == whole["accuracy"]


def test_deployed_sites_take_part_in_the_domains_that_they_have_with_all_their_images(config, tmp_path):
    for site, domains in [("north", ["day"]), ("south", ["day", "night"]), ("west", ["night"])]:
        for domain in domains:
            write_domain(tmp_path / site / "data" / domain, ["red", "green"], count=5)
    overrides = ["data.source=folders", "data.path=null", "data.domains=true", "data.holdout=0", "training.rounds=1"]

    support.train(config, tmp_path / "run", *overrides, "method.name=lwf", grid=Hosts(tmp_path))

    rounds = [(line["sites"], line["examples"]) for line in support.rounds(tmp_path / "run")]
    assert rounds == [(["north", "south"], 20), (["south", "west"], 20)]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["tasks.domains=[dya]"], "names 'dya', and no site has it. The nearest is 'day'"),
        (["tasks.domains=[day]", "tasks.classes=[[blue]]"], "no site has images of it in 'day'"),
        (["tasks.domains=[day]", "tasks.classes=[[red],[red]]"], "one entry per task"),
    ],
)
def test_a_mistaken_domain_is_named(config, tmp_path, overrides, message):
    write_domain(tmp_path / "data/day", ["red"], count=3)
    write_domain(tmp_path / "data/night", ["blue"], count=3)

    with pytest.raises(InputError, match=message):
        support.train(config, tmp_path / "run", f"data.path={tmp_path}/data", "data.domains=true", *overrides)


def test_check_counts_by_domain(tmp_path):
    support.write_folders(tmp_path / "day", ["red"], train=3, test=2)
    support.write_folders(tmp_path / "night", ["red", "blue"], train=1, test=1)

    lines = [" ".join(line.split()) for line in check_folder(tmp_path, domains=True)]

    assert (lines[1], lines[4]) == ("3 2 day/red", "5 4 in 2 classes and 2 domains")


def write_tiny_imagenet(root):
    """As it unpacks: boxes beside each class's images, a flat val/, and a test/ without labels."""
    lines = []
    for index, colour in enumerate(list(support.COLOURS)[:4]):
        support.write_class(root / f"train/n0{index}/images", support.pictures(colour, 2, size=64))
        (root / f"train/n0{index}/n0{index}_boxes.txt").write_text("000.png\t0\t0\t63\t63\n")
        support.write_class(root / "val/images", support.pictures(colour, 1, seed=1, size=64))
        (root / "val/images/000.png").rename(root / f"val/images/val_{index}.JPEG")
        lines.append(f"val_{index}.JPEG\tn0{index}\t0\t0\t63\t63")
    support.write_class(root / "test/images", support.pictures("red", 1, size=64))
    (root / "val/val_annotations.txt").write_text("\n".join(reversed(lines)))


def write_imagenet100(root):
    for index, colour in enumerate(list(support.COLOURS)[:4]):
        support.write_class(root / f"train.X{index // 2 + 1}/n0{index}", support.pictures(colour, 1, size=40))
        support.write_class(root / f"val.X/n0{index}", support.pictures(colour, 1, seed=1, size=40))


@pytest.mark.parametrize(
    ("preset", "write"), [("tiny-imagenet", write_tiny_imagenet), ("imagenet100", write_imagenet100)]
)
def test_an_imagenet_preset_gets_through_two_tasks_in_the_real_layout(tmp_path, preset, write):
    write(tmp_path / "data")
    brief = "tasks.count=2 federation.sites=1 training.rounds=1 training.epochs=1 training.threads=1 report.html=false"
    brief += " method.buffer_size=2 method.profile_steps=1 method.replay_batch_size=1"
    brief += " training.device=cpu training.precision=float32"
    synthesis = "method.synthesis={width: 4, warmup_rounds: 0, rounds: 1, steps: 1, batch_size: 2}"

    results = support.train(preset, tmp_path / "run", f"data.path={tmp_path}/data", *brief.split(), synthesis)

    assert [len(row) for row in results["accuracy"]] == [1, 2] and results["final_accuracy"] is not None
    assert [len(weights) for weights in results["forgetting_weights"][1].values()] == [1]  # One site, one old task.
    assert load_model(tmp_path / "run").model.backbone.stages[0][0][0].kernel_size == (7, 7)
    test = sources.load(DataSettings(source="folders", path=tmp_path / "data"), "test", tmp_path / "cache")
    assert isinstance(test.pixels, np.memmap) and test.names == ["n00", "n01", "n02", "n03"]
    assert np.abs(test.pixels.mean((1, 2)) - list(support.COLOURS.values())[:4]).max() < 5


def test_one_task_of_domains_with_different_classes_resumes(config, tmp_path, monkeypatch):
    for domain, names in [("day", ["red", "green"]), ("night", ["red", "blue"])]:
        support.write_folders(tmp_path / "data" / domain, names, seed=len(domain))
    overrides = [f"data.path={tmp_path}/data", "data.domains=true", "method.name=joint", "method.head=gaussian"]
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Trainer, "_round", lambda *_: 1 / 0)
        patch.setattr("server_app.training.trainer.users_line", lambda error: None)
        support.train(config, tmp_path / "run", *overrides)

    results = support.resume(tmp_path / "run")

    assert results["status"] == "finished" and results["left_out"]["images"] == 4 * 20
