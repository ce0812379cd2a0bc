import errno
import os
import shutil

import pytest

from can_flower.errors import FederationError, InputError
from can_flower.messages import decode
from server_app.runtimes.in_process import InProcessGrid
from strategies.methods.can import Synthesis
from tests import support
from tests.support.grids import Killed


class Dying(InProcessGrid):
    """The server dies when the second site has done the work that ``when`` describes."""

    def __init__(self, **when):
        super().__init__()
        self.when = {"site": "site-2", **when}

    def deliver(self, message):
        reply, envelope = super().deliver(message), decode(message.content)[1]
        if self.when.items() <= (envelope | {"task": len(envelope["history"])}).items():
            raise Killed
        return reply


@pytest.mark.parametrize(
    "when",
    [
        {"site": None},
        {"task": 1, "round": 1},
        {"task": 2, "round": 2},
        {"task": 3, "exchange": "profile"},
        {"task": 2, "exchange": "expertise"},
    ],
    ids=str,
)
def test_a_killed_run_resumes_to_the_same_weights(config, reference, tmp_path, when):
    with pytest.raises(Killed):
        support.train(config, tmp_path, grid=Dying(**when))

    results = support.resume(tmp_path)

    assert support.weights(tmp_path) == support.weights(reference)
    for key in ("accuracy", "experts", "budgets"):
        assert results[key] == support.results(reference)[key]
    assert [line["loss"] for line in support.rounds(tmp_path)] == [line["loss"] for line in support.rounds(reference)]


def test_a_run_killed_in_synthesis_repeats_no_round(config, reference, tmp_path, monkeypatch):
    generate = Synthesis.generate

    def die_in_the_last_task(self, index):
        if len(self.experts) == 6 and index == 2:
            raise Killed
        return generate(self, index)

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Synthesis, "generate", die_in_the_last_task)
        support.train(config, tmp_path)
    support.resume(tmp_path, grid=Dying(round=2))

    assert {path.name for path in (tmp_path / "objects").iterdir()} == {
        path.name for path in (reference / "objects").iterdir()
    }


@pytest.mark.parametrize("writes", [7, 16, 33])
def test_a_full_disk_stops_the_run_and_loses_nothing(config, reference, tmp_path, monkeypatch, writes):
    calls = []

    def fsync(descriptor):
        calls.append(descriptor)
        if len(calls) >= writes:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(FederationError, match="No space left on device"):
        patch.setattr(os, "fsync", fsync)
        support.train(config, tmp_path)
    support.resume(tmp_path)

    assert support.weights(tmp_path) == support.weights(reference)


def test_resume_changes_nothing_that_shapes_the_model(reference, tmp_path):
    shutil.copytree(reference, tmp_path / "run")

    with pytest.raises(InputError, match=r"cannot change training\.rounds"):
        support.resume(tmp_path / "run", "training.rounds=9")
    results = support.resume(tmp_path / "run", "federation.deadline=9")

    assert results["accuracy"] == support.results(reference)["accuracy"]
    assert support.weights(tmp_path / "run") == support.weights(reference)


@pytest.mark.parametrize(
    ("pattern", "content", "message"),
    [
        ("checkpoint.json", '{"task": ', "checkpoint.json is damaged"),
        ("manifest.json", '{"format": 99}', "has format 99"),
        ("objects/*", "rot", "safetensors is missing or damaged"),
    ],
)
def test_damage_is_named(reference, tmp_path, pattern, content, message):
    shutil.copytree(reference, tmp_path / "run")
    next((tmp_path / "run").glob(pattern)).write_text(content)

    with pytest.raises(InputError, match=message):
        support.extend(tmp_path / "run", "tasks.classes=[[red]]")
