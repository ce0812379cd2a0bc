"""Whole runs, in-process."""

import json
import shutil

import numpy as np
import pytest
import torch
from flwr.app import Context, RecordDict
from safetensors.torch import load

from can_flower import load_model
from can_flower.errors import FederationError, InputError
from can_flower.messages import decode
from server_app.app import app
from server_app.runs.directory import locked
from server_app.runtimes.in_process import InProcessGrid
from tests import support
from tests.support.grids import Recording
from tests.support.trees import listed


def test_results_have_the_documented_form(reference):
    results = support.results(reference)

    assert (results["format"], results["status"], results["method"], results["seed"]) == (1, "finished", "can", 0)
    assert sorted(name for task in results["tasks"] for name in task) == list(support.COLOURS)
    assert [len(row) for row in results["accuracy"]] == [1, 2, 3]
    assert results["final_accuracy"] == pytest.approx(sum(results["accuracy"][2]) / 3)
    assert [len(experts) for experts in results["experts"]] == [2, 4, 6]
    assert {(len(budgets), sum(budgets)) for budgets in results["budgets"][2].values()} == {(2, 12)}
    assert results["seconds"]["total"] > 0 and min(results["bytes"].values()) > 0
    assert [(line["task"], line["round"]) for line in support.rounds(reference)] == [
        (task, number) for task in (1, 2, 3) for number in (1, 2)
    ]


def test_checkpoints_are_pruned_and_each_tasks_model_is_kept(reference):
    assert len(list((reference / "objects").iterdir())) == 2  # The pool, and the model, which is the teacher too.
    assert [len(load_model(reference / "tasks" / task).classes) for task in "123"] == [2, 4, 6]
    assert not (reference / "cache").exists()


def test_the_seed_decides_the_weights(config, reference, tmp_path):
    torch.manual_seed(99)
    support.train(config, tmp_path / "same")
    support.train(config, tmp_path / "other", "seed=1")

    assert support.weights(tmp_path / "same") == support.weights(reference) != support.weights(tmp_path / "other")


def test_memory_mapped_folders_give_the_weights_of_the_same_images_in_an_npz(config, reference, tmp_path):
    support.write_folders(tmp_path / "data", support.COLOURS, train=30)

    support.train(config, tmp_path / "run", f"data.path={tmp_path}/data")

    assert support.weights(tmp_path / "run") == support.weights(reference)


def test_teacher_and_buffer_travel_once_per_task(config, tmp_path):
    grid = Recording()
    support.train(config, tmp_path, grid=grid)

    sent = [decode(message.content) for message in grid.traffic[::2]]
    mine = [(len(envelope["history"]), envelope["round"], *payload.bundles) for payload, envelope in sent]
    assert sum("teacher" in entry for entry in mine) == 2 * 3  # Two later tasks, three sites.
    assert {entry[2:] for entry in mine if entry[1] == 2} == {("model",)}


def test_half_precision_transport_halves_the_traffic_and_stores_full_precision(config, reference, tmp_path):
    results = support.train(config, tmp_path, "federation.transport=float16")

    assert results["bytes"]["up"] / support.results(reference)["bytes"]["up"] == pytest.approx(0.5, abs=0.02)
    assert load(support.weights(tmp_path))["head.weight"].dtype == torch.float32


def test_joint_training_learns_the_colours(config, tmp_path):
    results = support.train(config, tmp_path, "method.name=joint", "training.rounds=8", "federation.dirichlet=null")

    assert len(results["tasks"]) == 1
    assert results["final_accuracy"] == 100
    assert results["forgetting"] is None


def test_final_accuracy_weighs_unequal_tasks_by_their_images(config, tmp_path):
    results = support.train(config, tmp_path, "method.name=finetune", "tasks.classes=[[red,green,blue],[pink,cyan]]")

    first, second = results["accuracy"][1]
    assert first != second
    assert results["final_accuracy"] == pytest.approx((30 * first + 20 * second) / 50)


@pytest.mark.parametrize(
    "overrides",
    [
        "federation.dirichlet=0.001 federation.sites=8",
        "federation.dirichlet=0.01 training.batch_size=128",
        "federation.sites=70 federation.dirichlet=null method.experts=false method.adaptive_budgets=false",
        "tasks.classes=[[red],[green],[red,green],[blue,red]] training.logit_adjustment=true",
        "method.synthesis.batch_size=2 method.synthesis.rounds=1",
        "training.precision=bfloat16 method.feature_weight=1 method.real_distillation=1",
    ],
)
def test_awkward_settings_end_with_finite_weights(config, tmp_path, overrides):
    results = support.train(config, tmp_path, "training.rounds=1", "training.epochs=1", *overrides.split())

    assert all(tensor.isfinite().all() for tensor in load(support.weights(tmp_path)).values())
    if "0.001" in overrides:  # Two classes, each all but whole at one site, cannot fill eight sites.
        assert len(support.rounds(tmp_path)[0]["sites"]) == len(results["budgets"][1]) < 8
    if "sites=70" in overrides:
        assert len(support.rounds(tmp_path)[0]["sites"]) == 60


def test_a_buffer_smaller_than_the_old_classes_works_with_a_warning(config, tmp_path, capsys):
    support.train(config, tmp_path, "method.buffer_size=3")

    assert "3 images cannot show all 4 old classes" in capsys.readouterr().err
    assert [len(line["sites"]) for line in support.rounds(tmp_path)] == [3] * 6  # Two rounds in each of three tasks.
    assert len(load_model(tmp_path).classes) == 6


def test_a_holdout_never_opens_the_test_images(config, tmp_path):
    np.savez(tmp_path / "data.npz", **support.arrays() | {"x_test": np.array(["not an image"])})

    results = support.train(config, tmp_path / "run", f"data.path={tmp_path}/data.npz", "data.holdout=0.3")

    assert results["evaluated_on"] == "held-out"
    assert results["final_accuracy"] is not None
    assert support.rounds(tmp_path / "run")[0]["examples"] < 55


def test_when_every_site_fails_the_checkpoint_stands(config, tmp_path):
    with pytest.raises(FederationError, match=r"(?s)site-1: .*NaN.*site-3: .*a lower training.lr"):
        support.train(config, tmp_path, "training.lr=1e30", "training.clip=null")

    assert support.results(tmp_path)["status"] == "failed"
    checkpoint = json.loads((tmp_path / "checkpoint.json").read_text())
    stored = load((tmp_path / f"objects/{checkpoint['model']}.safetensors").read_bytes())
    assert checkpoint["round"] == 0 and all(tensor.isfinite().all() for tensor in stored.values())


def test_a_run_is_never_overwritten_or_shared(config, reference, tmp_path):
    with pytest.raises(InputError, match="not empty"):
        support.train(config, reference)
    shutil.copytree(reference, tmp_path / "run")
    with locked(tmp_path / "run"), pytest.raises(InputError, match="Another server"):
        support.resume(tmp_path / "run")


@pytest.mark.parametrize("override", ["data.path=/no/such.npz", "tasks.count=7", "training.device=cuda:99"])
def test_bad_input_leaves_no_run_directory_in_the_way(config, tmp_path, override):
    with pytest.raises(InputError):
        support.train(config, tmp_path / "run", override)

    assert not (tmp_path / "run").exists()


def test_the_server_says_how_to_show_the_gpu_to_the_sites(config, tmp_path, capsys):
    from contextlib import nullcontext
    from dataclasses import replace
    from unittest.mock import Mock

    from server_app.settings.reading import load_settings
    from server_app.training import actions

    def runtime(runner):
        runner.compute = Mock(wraps=replace(runner.compute), device=torch.device("cuda"))
        return nullcontext(InProcessGrid())

    actions.run(load_settings(str(config), ["method.name=joint"]), tmp_path, runtime)

    assert "client-resources-num-gpus=0.33" in capsys.readouterr().err


def test_a_round_invites_a_seeded_share_and_every_site_can_still_be_an_expert(config, tmp_path):
    partial = ("federation.sites=5", "federation.participation=0.4", "federation.dirichlet=null", "training.rounds=4")

    results = support.train(config, tmp_path, *partial, "tasks.count=2")

    invited = [tuple(line["sites"]) for line in support.rounds(tmp_path)]
    assert {len(sites) for sites in invited} == {2} and len(set(invited)) > 2
    assert [len(scores) for scores in results["expertise"]] == [5, 5]


def test_under_flwr_run_the_last_line_and_the_status_show_a_refusal(config, tmp_path, capsys):
    def flwr_run(overrides):
        given = {"action": "run", "config": str(config), "out": str(tmp_path), "overrides": overrides}
        app(InProcessGrid(), Context(1, 1, {}, RecordDict(), given))
        return capsys.readouterr().err.splitlines()[-1], support.results(tmp_path)["status"]

    assert flwr_run("data.path=here") == ("Failed: data.path must be an absolute path here, not 'here'.", "failed")
    assert flwr_run("tasks.count=7")[1] == "failed"
    assert flwr_run("method.name=joint") == (f"Finished: {tmp_path}", "finished")
    assert flwr_run("method.name=joint")[1] == "finished"  # Refused, and the run that is there is untouched.


@pytest.mark.parametrize(("clip", "error"), [("10", InputError), ("null", FederationError)])
def test_training_that_diverges_stops_and_names_the_rate(config, tmp_path, clip, error):
    rate = "300" if clip == "10" else "1e12"

    with pytest.raises(error, match=r"(?s)diverged.*training\.lr \(now"):
        support.train(config, tmp_path, "method.name=finetune", f"training.lr={rate}", f"training.clip={clip}")

    assert support.results(tmp_path)["status"] == "failed" and not (tmp_path / "model.safetensors").exists()


def test_an_unsplit_folder_trains_and_is_scored_on_the_rest(config, tmp_path):
    for name in ("red", "green"):
        support.write_class(tmp_path / "data" / name, support.pictures(name, 20))
    tests = len(listed(tmp_path / "data", "test", test_share=0.2).split())
    brief = ("method.name=finetune", "training.rounds=4", "tasks.count=1", "federation.sites=1")

    results = support.train(config, tmp_path / "run", f"data.path={tmp_path}/data", *brief)

    assert (results["evaluated_on"], results["final_accuracy"]) == ("test", 100)
    assert support.rounds(tmp_path / "run")[0]["examples"] == 40 - tests < 40
