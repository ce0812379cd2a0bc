"""Whatever a message advises is done here as it says, and must work."""

import errno
import os
import re
import shutil
from types import SimpleNamespace

import pytest

from can_flower import load_model
from can_flower.data import resources
from can_flower.errors import FederationError, InputError, ResumableError
from can_flower.storage.files import write_atomically
from client_app.guard.peers import require_pinned
from client_app.handlers import moments
from server_app.editing import classes
from server_app.settings.reading import PRESETS, load_settings
from server_app.training import memory
from tests import support
from tests.support.heads import class_counts
from tests.support.trust import CLOSED_FORM, Sites

HEAD = ("method.name=closed-form", "method.descriptor=features", "tasks.count=1")
TRAINED = ("method.name=finetune", "tasks.classes=[[red,green]]", "training.rounds=1", "training.epochs=1")
QUICK = ("training.threads=1", "training.precision=float32", "report.html=false", "data.image_size=8")
COLOURS = ["blue", "green", "red"]


def unsplit(root, names, count, seed=0):
    for name in names:
        support.write_class(root / name, support.pictures(name, count, seed))
    return f"data.path={root}"


def refusal(action, *arguments, **options):
    """The message of a failure that must not advise a resume."""
    with pytest.raises((InputError, FederationError)) as stop:
        action(*arguments, **options)
    assert not isinstance(stop.value, ResumableError)
    return str(stop.value)


def advised(message, key):
    """The ``key=value`` that a message names last."""
    return re.findall(rf"{re.escape(key)}=[\w.-]*\w", message)[-1]


def small_network(preset):
    """In the place of the preset's own, which is large or has to be fetched."""
    if preset == "folders":
        return (
            "model.name=cnn",
            "training.rounds=1",
            "method.synthesis={width: 4, warmup_rounds: 1, rounds: 2, steps: 1}",
        )
    if preset == "patches":
        return ("model.name=patches-small",)
    return "model.name=cnn", "model.input_size=null", "method.descriptor=features"


@pytest.mark.parametrize(
    "preset", [name for name, path in PRESETS.items() if path.parent.name == "presets" and name != "demo"]
)
def test_three_classes_of_six_pictures_train_at_three_masked_sites(preset, tmp_path):
    data = unsplit(tmp_path / "data", COLOURS, 6)

    results = support.train(preset, tmp_path / "run", data, *QUICK, *small_network(preset))

    assert (results["status"], len(results["sites"]), results["privacy"]["secure_sums"]) == ("finished", 3, True)
    if preset != "folders":
        answers = load_model(tmp_path / "run").predict([support.pictures(name, 1, seed=9)[0] for name in COLOURS])
        assert [name for name, _ in answers] == COLOURS and results["left_out"]["left_out"] == 0


def test_so_do_many_pictures_of_few_persons_also_after_a_resume(config, tmp_path, monkeypatch, capsys):
    for name in COLOURS:
        for seed in range(3):
            support.write_class(tmp_path / "data/train" / name / f"{name}{seed}", support.pictures(name, 4, seed))
    settings = (*HEAD[:2], f"data.path={tmp_path}/data", "data.group=folder", "federation.secure_sums=true")
    with support.interrupt(monkeypatch):
        support.train(config, tmp_path / "run", *settings)

    support.resume(tmp_path / "run")

    assert class_counts(tmp_path / "run") == dict.fromkeys(COLOURS, 12)
    assert capsys.readouterr().err.count("too small for method.minimum_count=5") == 2


def test_a_run_that_has_kept_the_minimum_keeps_it_for_a_small_extension(config, tmp_path, capsys):
    support.train(config, tmp_path / "run", *HEAD[:2], "tasks.classes=[[red,green]]")

    support.extend(tmp_path / "run", unsplit(tmp_path / "new/train", ["blue"], 2))

    assert "blue" not in class_counts(tmp_path / "run")
    assert "enough of their class have gathered for method.minimum_count=5" in capsys.readouterr().err


@pytest.mark.parametrize("network", ["cnn", "patches-small"])
def test_sites_with_too_few_images_are_told_what_to_set(config, tmp_path, network):
    for seed, site in enumerate(["north", "south"]):
        unsplit(tmp_path / site / "data", ["red", "green"], 2, seed)
    sites = Sites(tmp_path, ["north", "south"], north="minimum_count: 5")
    settings = (*CLOSED_FORM, f"model.name={network}", "federation.sites=2", "federation.secure_sums=true")
    message = refusal(support.train, config, tmp_path / "run", *settings, "data.holdout=0", grid=sites)
    sites.set_policy("north", re.search("`(.*)`", message)[1])

    remedy = advised(message, "method.minimum_count")
    support.train(config, tmp_path / "again", *settings, "data.holdout=0", remedy, grid=sites)

    assert class_counts(tmp_path / "again") == {"green": 4, "red": 4}


@pytest.mark.parametrize("names", [["red"], ["red", "Red."]])
def test_one_class_is_refused_unless_more_are_to_follow(config, tmp_path, capsys, names):
    unsplit(tmp_path / "data/train", names, 6)
    settings = (*HEAD, f"data.path={tmp_path}/data")
    message = refusal(support.train, config, tmp_path / "run", *settings)
    assert "only one class, 'red'" in message

    support.train(config, tmp_path / "run", *settings, advised(message, "data.classes"))
    assert "mean nothing until `extend`" in capsys.readouterr().err
    support.extend(tmp_path / "run")
    support.extend(tmp_path / "run", unsplit(tmp_path / "new", ["blue"], 6))

    assert load_model(tmp_path / "run").classes == ["red", "blue"]


def test_a_full_disk_is_explained_in_figures_and_either_remedy_works(config, tmp_path, monkeypatch):
    """Twelve pictures take 12 × 3 × 16² = 9,216 bytes, and a quarter of that at half the size."""
    settings, free = (*HEAD, unsplit(tmp_path / "data", ["red", "green"], 6), "data.test_share=0"), [3000]
    monkeypatch.setattr(resources.shutil, "disk_usage", lambda _: SimpleNamespace(free=free[0]))

    message = refusal(support.train, config, tmp_path / "run", *settings, "data.image_size=16")

    assert re.search(
        r"need 9 kB in .*, and 3 kB is free\. Make room for 6 kB more, or .* lower data.image_size", message
    )
    support.train(config, tmp_path / "smaller", *settings, "data.image_size=8")
    free[0] += 6216
    support.train(config, tmp_path / "run", *settings, "data.image_size=16")


def test_so_is_a_file_that_does_not_fit(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))

    with pytest.raises(OSError, match=r"the file needs 2 MB, and 0 bytes is free.*model"):
        write_atomically(tmp_path / "model", bytes(2_000_000))


@pytest.mark.parametrize("wild", [("training.lr=300",), ("training.lr=1e12", "training.clip=null")])
def test_a_diverged_run_is_started_again_at_a_lower_rate(config, tmp_path, wild):
    assert "lower training.lr" in refusal(support.train, config, tmp_path / "run", *TRAINED[:2], *wild)

    assert support.train(config, tmp_path / "again", *TRAINED, "training.lr=0.01", *wild[1:])["status"] == "finished"


def test_an_impossible_total_in_a_simulation_is_traced_without_masks(config, tmp_path):
    settings = (*HEAD, "federation.dirichlet=null", "federation.defence=robust", "bad_sites.kind=flipped")
    message = refusal(support.train, config, tmp_path / "run", *settings, "federation.secure_sums=true")

    results = support.train(config, tmp_path / "again", *settings, advised(message, "federation.secure_sums"))

    assert list(results["suspects"]) == ["site-1"]


def test_a_method_without_batches_is_not_told_to_lower_them(config, tmp_path, monkeypatch):
    def no_room(*_):
        raise MemoryError

    with monkeypatch.context() as short, pytest.raises(ResumableError, match="Free some, and then resume"):
        short.setattr(moments, "task_moments", no_room)
        support.train(config, tmp_path, *HEAD)

    assert support.resume(tmp_path)["status"] == "finished"


def test_a_head_that_is_too_wide_fits_with_fewer_features(config, tmp_path, monkeypatch):
    monkeypatch.setattr(memory, "memory_limit", lambda: 2**27)
    assert "method.random_features to fewer" in refusal(
        support.train, config, tmp_path / "run", *HEAD, "method.random_features=8192"
    )

    assert support.train(config, tmp_path / "run", *HEAD, "method.random_features=64")["status"] == "finished"


def test_a_run_without_test_images_is_scored_as_it_advises(config, tmp_path, capsys):
    settings = (*HEAD, f"data.path={support.write_folders(tmp_path / 'data', ['red', 'green'], 30, 0)}")
    assert support.train(config, tmp_path / "run", *settings)["final_accuracy"] is None

    remedy = advised(capsys.readouterr().err, "data.holdout")

    assert support.train(config, tmp_path / "again", *settings, remedy)["final_accuracy"] == 100


def test_a_run_resumes_once_its_folder_is_put_back(config, tmp_path, monkeypatch):
    data = support.write_folders(tmp_path / "data", ["red", "green"], 9, 1)
    with support.interrupt(monkeypatch):
        support.train(config, tmp_path / "run", *HEAD[:2], f"data.path={data}", "tasks.classes=[[red],[green]]")
    assert "Resume it first" in refusal(support.extend, tmp_path / "run")
    (data / "train/green").rename(data / "train/lime")
    assert "Put it back as it was" in refusal(support.resume, tmp_path / "run")
    (data / "train/lime").rename(data / "train/green")

    assert support.resume(tmp_path / "run")["status"] == "finished"


def test_merge_is_advised_only_where_it_can_work(config, tmp_path):
    support.train(config, tmp_path / "trained", *TRAINED)
    support.train(config, tmp_path / "solved", *HEAD)

    assert "merge" not in refusal(classes.rename, tmp_path / "trained", "red", "Green")
    assert "use merge" in refusal(classes.rename, tmp_path / "solved", "red", "Green")
    classes.merge(tmp_path / "solved", "Green", ["red"])
    assert "red" not in load_model(tmp_path / "solved").classes


@pytest.mark.parametrize(
    ("policy", "advice", "remedy"),
    [
        ("secure_sums: true", "needs federation.secure_sums=true", ["federation.secure_sums=true"]),
        ("individual_models: false", "needs federation.secure_sums=true", ["federation.secure_sums=true"]),
        ("individual_models: false", "or a method that trains nothing", HEAD[:2]),
        ("minimum_count: 6", "must be at least 6", ["method.minimum_count=6"]),
        ("epsilon: 8", "needs privacy.epsilon", [HEAD[0], "method.random_features=8", "privacy.epsilon=8"]),
    ],
)
def test_a_site_takes_part_once_the_run_is_as_its_refusal_says(config, tmp_path, policy, advice, remedy):
    sites = Sites(tmp_path, ["north", "south"], south=policy)
    settings = dict(each.split("=") for each in (*CLOSED_FORM[:2], *TRAINED, "federation.sites=2"))

    def train(*changes):
        changed = settings | dict(each.split("=") for each in changes)
        return support.train(config, tmp_path / "run", *map("=".join, changed.items()), grid=sites)

    assert advice in refusal(train)
    assert train(*remedy)["status"] == "finished"


def test_a_changed_key_is_accepted_once_the_named_file_is_deleted(tmp_path):
    require_pinned(tmp_path, {"south": "11" * 32})
    message = refusal(require_pinned, tmp_path, {"south": "22" * 32})

    (tmp_path / re.search(r"(\S+) in the state folder", message)[1]).unlink()

    require_pinned(tmp_path, {"south": "22" * 32})


def test_domains_are_learnt_once_they_are_spelt_alike_and_not_summed_again(config, tmp_path):
    for domain in ("day", "Day"):
        support.write_folders(tmp_path / "data" / domain, ["red", "green"], 9, 1)
    settings = (*HEAD[:2], f"data.path={tmp_path}/data", "data.domains=true", "method.minimum_count=1")
    assert "Rename one" in refusal(support.train, config, tmp_path / "run", *settings)
    (tmp_path / "data/Day").rename(tmp_path / "data/dusk")

    support.train(config, tmp_path / "run", *settings)

    assert len(support.extend(tmp_path / "run")["tasks"]) == 2
    assert "that are left to learn" in refusal(support.extend, tmp_path / "run", "tasks.domains=[day]")


@pytest.mark.parametrize(
    ("wrong", "advice", "right"),
    [
        ("model.name=patches", "Set method.name=closed-form", "model.name=patches method.name=closed-form"),
        ("data.domains=true method.name=glfc", "Use `cache`", "data.domains=true method.name=cache"),
        ("tasks.domains=[day]", "needs data.domains=true", "tasks.domains=[day] data.domains=true"),
        ("data.domains=true tasks.count=2", "give tasks.domains", "data.domains=true tasks.domains=[a,b]"),
        (
            "data.domains=true tasks.classes=[[a]]",
            "needs tasks.domains",
            "data.domains=true tasks.classes=[[a]] tasks.domains=[day]",
        ),
        (
            "method.name=closed-form privacy.epsilon=8 data.site_folders=true data.path=.",
            "Give tasks.classes",
            "method.name=closed-form privacy.epsilon=8 data.site_folders=true data.path=. tasks.classes=[[a,b]]",
        ),
        ("data.site_folders=true", "needs data.path=FOLDER", "data.site_folders=true data.path=."),
        ("data.source=npz", "needs data.path", "data.source=npz data.path=a.npz"),
        ("federation.dirichlet=", "write federation.dirichlet=null", "federation.dirichlet=null"),
        ("training.rounds=1.000", "without a point", "training.rounds=1000"),
    ],
)
def test_settings_are_accepted_once_they_are_changed_as_advised(tmp_path, wrong, advice, right):
    assert advice in refusal(load_settings, "folders", wrong.split(), tmp_path)

    load_settings("folders", right.split(), tmp_path)
