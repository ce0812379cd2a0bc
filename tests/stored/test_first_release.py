"""Runs that release 0.1 left half-way resume, and those that it finished predict and extend.

Never write these fixtures again: they stand for runs that users already have. Each was made from ``support.arrays()``.
Those in ``killed`` stop after the first of the second task's three rounds, or between the first task's last round
and its synthesis. Their ``cache`` is left out, and a file that occurs twice is a link.

CPUs differ in the last bits and training magnifies that, so no final model can be expected here. These tests follow
each stored tensor to where it is used. ``benchmarks.compare --resume`` compares final models on one CPU.
"""

import json
import shutil
from itertools import product

import pytest
from safetensors.torch import load_file

from can_flower import load_model
from can_flower.messages import decode
from tests import support
from tests.support.grids import Recording

STORED = support.ROOT / "tests" / "stored" / "release-0.1"
KILLED = ["can-plus", "ewc", "fedcil-frozen", "can-before-synthesis", "can-frozen-before-synthesis"]
FINISHED = ["can-plus", "fedcil-frozen"]


def grouped(names):
    return [pytest.param(name, marks=pytest.mark.xdist_group(f"released {name}")) for name in names]


def read(path):
    return json.loads(path.read_text())


def stored_bundles(run):
    checkpoint = read(run / "checkpoint.json")
    digests = {"model": checkpoint["model"], **checkpoint["bundles"]}
    return {name: load_file(run / "objects" / f"{digest}.safetensors") for name, digest in digests.items()}


def rows(pixels):
    return {image.numpy().tobytes() for image in pixels}


def assert_goes_on_from(stored, run, grid, *, grown=()):
    """``grown`` has the names of tensors that get rows for new classes before they are sent."""
    checkpoint, bundles = read(stored / "checkpoint.json"), stored_bundles(stored)
    log = (stored / "rounds.jsonl").read_bytes()[: checkpoint["log_bytes"]]
    assert (run / "rounds.jsonl").read_bytes().startswith(log)  # A repeated round would have other seconds.
    assert [(line["task"], line["round"]) for line in support.rounds(run)] == list(product((1, 2), (1, 2, 3)))

    requests = [decode(message.content) for message in grid.traffic[::2]]
    first_states = {envelope["site"]: envelope["state"] for _, envelope in requests[::-1] if envelope["site"]}
    assert {site: state for site, state in first_states.items() if state} == checkpoint["site_states"]

    sent = [(name, bundle.tensors()) for payload, _ in requests for name, bundle in payload.bundles.items()]
    if pool := bundles.pop("pool", None):
        buffers = [tensors["pixels"] for name, tensors in sent if name == "buffer"]
        assert buffers and all(rows(pixels) <= rows(pool["pixels"]) for pixels in buffers)
    if gaussians := bundles.pop("gaussians", None):
        assert stored_bundles(run)["gaussians"]["counts"][:2].equal(gaussians["counts"])
    contents = {(key, tensor.numpy().tobytes()) for _, tensors in sent for key, tensor in tensors.items()}
    for name, tensors in bundles.items():
        unsent = {key for key, tensor in tensors.items() if (key, tensor.numpy().tobytes()) not in contents}
        assert unsent <= set(grown), name


@pytest.mark.parametrize("name", grouped(KILLED))
def test_a_killed_run_resumes_with_all_of_its_state(name, npz, tmp_path, capsys):
    stored = STORED / "killed" / name
    run, grid = shutil.copytree(stored, tmp_path / "run"), Recording()

    results = support.resume(run, f"data.path={npz}", grid=grid)

    assert results["status"] == "finished"
    assert "Warning" not in capsys.readouterr().err
    assert_goes_on_from(stored, run, grid)
    if name.startswith("can"):
        assert [list(scores) for scores in results["expertise"]] == [["site-1", "site-2"]] * 2
        assert None not in results["experts"][0].values()


@pytest.mark.parametrize("name", grouped(FINISHED))
def test_a_finished_run_predicts_and_extends_with_all_of_its_state(name, npz, tmp_path, capsys):
    stored, content = STORED / "finished" / name, support.arrays()
    run, names = shutil.copytree(stored, tmp_path / "run"), content["class_names"][content["y_test"]]

    answers = load_model(run).predict(content["x_test"])
    right = sum(answer == truth for (answer, _), truth in zip(answers, names, strict=True))
    assert 100 * right / 20 == support.results(stored)["final_accuracy"]

    results = support.extend(run, f"data.path={npz}", "tasks.classes=[[blue,pink]]", grid=(grid := Recording()))

    assert results["status"] == "finished" and load_model(run).classes == ["red", "green", "blue", "pink"]
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if "Warning" in line]
    assert "/srv/shapes.npz" in warning  # Where the first task's test images were.
    assert_goes_on_from(stored, run, grid, grown=("head.weight", "head.bias", "generator.by_class"))
