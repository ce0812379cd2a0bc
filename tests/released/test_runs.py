"""Runs that release 0.1 left half-way resume, and those that it finished predict and extend.

Never write these fixtures again: they stand for runs that users already have. Each was made from ``support.arrays()``.
Those in ``killed`` stop after the first of the second task's three rounds, or between the first task's last round
and its synthesis. Their ``cache`` is left out, and a file that occurs twice is a link.

CPUs differ in the last bits, so these tests ask for a close result. ``benchmarks.compare --resume`` asks for the same.
"""

import json
import shutil

import pytest
from safetensors.torch import load_file

from can_flower import load_model
from tests import support

STORED = support.ROOT / "tests" / "stored" / "release-0.1"
KILLED = ["can-plus", "ewc", "fedcil-frozen", "can-before-synthesis", "can-frozen-before-synthesis"]
FINISHED = ["can-plus", "fedcil-frozen"]
TOLERANCE = 0.02


def grouped(names):
    return [pytest.param(name, marks=pytest.mark.xdist_group(f"released {name}")) for name in names]


def read(path):
    return json.loads(path.read_text())


@pytest.fixture(scope="module")
def uninterrupted(npz, tmp_path_factory):
    """Call it with a killed run's name, for a whole run of today's code with that run's settings."""
    root = tmp_path_factory.mktemp("uninterrupted")

    def provide(name):
        if not (root / name).exists():
            settings = read(STORED / "killed" / name / "manifest.json")["stages"][0]["settings"]
            (root / "settings.yaml").write_text(json.dumps(settings))
            support.train(root / "settings.yaml", root / name, f"data.path={npz}")
        return root / name

    return provide


def gaps(run, whole):
    """How far the published model is from the whole run's, as a share of how far the second task moved it."""
    own, target, start = (load_file(each / "model.safetensors") for each in (run, whole, whole / "tasks" / "1"))
    assert own.keys() == target.keys()
    shares = {}
    for name, tensor in target.items():
        moved = tensor.double().clone()
        moved[tuple(map(slice, start[name].shape))] -= start[name]
        shares[name] = ((own[name] - tensor).double().norm() / moved.norm().clamp(min=1e-4)).item()
    return shares


def assert_goes_on_like(run, stored, whole):
    log = (stored / "rounds.jsonl").read_bytes()[: read(stored / "checkpoint.json")["log_bytes"]]
    assert (run / "rounds.jsonl").read_bytes().startswith(log)  # A repeated round would have other seconds.
    for key in ("task", "round", "sites", "examples"):
        assert [line[key] for line in support.rounds(run)] == [line[key] for line in support.rounds(whole)]
    assert max(gaps(run, whole).values()) < TOLERANCE


@pytest.mark.parametrize("name", grouped(KILLED))
def test_a_killed_run_resumes_with_all_of_its_state(name, uninterrupted, npz, tmp_path, capsys):
    stored = STORED / "killed" / name
    run = shutil.copytree(stored, tmp_path / "run")

    results = support.resume(run, f"data.path={npz}")

    assert results["status"] == "finished"
    assert "Warning" not in capsys.readouterr().err
    assert_goes_on_like(run, stored, uninterrupted(name))
    if name.startswith("can"):
        assert [list(scores) for scores in results["expertise"]] == [["site-1", "site-2"]] * 2
        assert None not in results["experts"][0].values()


@pytest.mark.parametrize("name", grouped(FINISHED))
def test_a_finished_run_predicts_and_extends_with_all_of_its_state(name, uninterrupted, npz, tmp_path, capsys):
    stored, content = STORED / "finished" / name, support.arrays()
    run, names = shutil.copytree(stored, tmp_path / "run"), content["class_names"][content["y_test"]]

    answers = load_model(run).predict(content["x_test"])
    right = sum(answer == truth for (answer, _), truth in zip(answers, names, strict=True))
    assert 100 * right / 20 == support.results(stored)["final_accuracy"]

    results = support.extend(run, f"data.path={npz}", "tasks.classes=[[blue,pink]]")

    assert results["status"] == "finished" and load_model(run).classes == ["red", "green", "blue", "pink"]
    assert "Warning" not in capsys.readouterr().err
    assert_goes_on_like(run, stored, uninterrupted(name))
