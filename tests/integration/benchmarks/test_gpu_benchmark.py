"""``python -m benchmarks.gpu`` stops in time, keeps what it has, and goes on."""

import re
import subprocess
import sys

import psutil
import pytest

from benchmarks import gpu
from tests import support


def script(text):
    return [sys.executable, "-S", "-c", text]


def statuses(out, steps):
    return [gpu.read(out, step).get("status") for step in steps]


def test_a_step_that_outlasts_the_call_is_killed_and_taken_up_by_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "GRACE_SECONDS", 1)
    deaf = "import os, signal; signal.signal(15, signal.SIG_IGN); print(os.getpid(), flush=True); signal.pause()"
    steps = {"stuck": script(deaf), "later": script("")}

    gpu.advance(steps, tmp_path, 2.5, retry=False)

    assert statuses(tmp_path, steps) == ["unfinished", None]
    assert not any(psutil.pid_exists(int(each)) for each in (tmp_path / "stuck.log").read_text().split())
    gpu.advance(steps | {"stuck": script("")}, tmp_path, 600, retry=False)
    assert statuses(tmp_path, steps) == ["done", "done"]


def test_only_a_refused_step_is_tried_again_unasked(tmp_path):
    endings = {"good": "0", "broken": "'the cause'", "without data": "2"}
    steps = {name: script(f"print('ran', flush=True); raise SystemExit({code})") for name, code in endings.items()}

    for retry in (False, False, False, True):
        gpu.advance(steps, tmp_path, 600, retry=retry)

    assert [(tmp_path / f"{name}.log").read_text().count("ran") for name in steps] == [1, 2, 4]
    assert statuses(tmp_path, steps) == ["done", "failed", "refused"]
    assert gpu.read(tmp_path, "broken")["cause"] == "the cause"


def test_it_takes_every_file_that_has_cuda_tests():
    marked = (
        path for path in support.ROOT.glob("tests/**/test_*.py") if re.search(r"support\.CUDA\b", path.read_text())
    )

    assert {path.relative_to(support.ROOT).as_posix() for path in marked} == set(gpu.CUDA_TESTS)


@pytest.mark.slow
def test_a_rehearsal_takes_every_step(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu", "--rehearse", "--seconds", "3000", "--out", str(tmp_path)]

    subprocess.run(command, cwd=support.ROOT, check=True)

    assert set(statuses(tmp_path, gpu.STEPS)) == {"done"}
    assert list(gpu.read(tmp_path, "tests")["outcomes"].values()) == ["passed"] * 3
    assert "synthesis: product / usual" in gpu.read(tmp_path, "speed-graphs")
    assert support.results(tmp_path / "can-plus")["final_accuracy"] == gpu.read(tmp_path, "can-plus")["final_accuracy"]
