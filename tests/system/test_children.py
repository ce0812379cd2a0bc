"""The processes that a sweep and ``can_flower.run`` start end with them."""

import json
import signal
import subprocess
import sys

import pytest

from benchmarks.federation import marked, wait_for
from tests import support
from tests.system.test_simulation import environment, loopback_only  # noqa: F401

SCRIPT = """\
import asyncio, os, signal, sys, threading, time
from pathlib import Path
import psutil
import can_flower
from can_flower.errors import InputError

config, root = sys.argv[1], Path(sys.argv[2])

def state():
    handlers = [signal.getsignal(each) for each in (signal.SIGINT, signal.SIGTERM)]
    return handlers, sys.excepthook, psutil.Process().children(recursive=True), "ray" in sys.modules

def interrupt():
    while not (root / "endless/rounds.jsonl").exists():
        time.sleep(0.1)
    os.kill(os.getpid(), signal.SIGINT)

async def in_a_thread_of_a_loop():
    return await asyncio.to_thread(can_flower.run, config, out=root / "whole")

signal.signal(signal.SIGINT, signal.default_int_handler)
before = state()
threading.Thread(target=interrupt, daemon=True).start()
try:
    can_flower.run(config, {"training.rounds": 100_000}, out=root / "endless")
except KeyboardInterrupt:
    print("interrupted", state() == before)
try:
    can_flower.run(config, {"tasks.count": 99}, out=root / "refused")
except InputError as error:
    print("refused", "99" in str(error))
print(asyncio.run(in_a_thread_of_a_loop())["status"], state() == before)
"""


def test_a_killed_sweep_leaves_no_process(config, tmp_path, environment):  # noqa: F811
    sweep = {"base": str(config), "methods": ["finetune"], "grid": {"training.rounds": [100_000]}}
    (tmp_path / "sweep.yaml").write_text(json.dumps(sweep))
    command = [sys.executable, "-m", "server_app", "sweep", tmp_path / "sweep.yaml", "--out", tmp_path / "out"]
    process = subprocess.Popen(command, env=environment, cwd=support.ROOT)
    wait_for(lambda: process.poll() is not None or list(tmp_path.rglob("rounds.jsonl")), "the first round")
    assert len(marked(f"{tmp_path}/")) == 2

    process.kill()

    assert process.wait() == -signal.SIGKILL
    wait_for(lambda: not marked(f"{tmp_path}/"), "every process to end", seconds=60)


@pytest.mark.slow
def test_ray_from_python_after_an_interrupt_and_a_refusal(config, reference, tmp_path, environment):  # noqa: F811
    command = [*loopback_only(), sys.executable, "-c", SCRIPT, config, tmp_path]

    done = subprocess.run(command, env=environment, cwd=support.ROOT, capture_output=True, text=True, timeout=900)

    assert done.stdout.splitlines() == ["interrupted True", "refused True", "finished True"], done.stderr
    assert support.weights(tmp_path / "whole") == support.weights(reference) and "Task 3/3" in done.stderr
    wait_for(lambda: not marked(f"{tmp_path}/"), "every process to end", seconds=20)
