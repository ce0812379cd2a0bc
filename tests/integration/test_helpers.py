"""The processes that help an in-process run."""

import os
import subprocess
import sys
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from types import SimpleNamespace

import psutil
import pytest
from flwr.app import Message

from benchmarks.federation import wait_for
from can_flower.messages import Payload, decode, encode
from can_flower.training import compute
from server_app.runtimes import in_process
from server_app.runtimes.helpers import Helper
from server_app.settings.reading import build
from tests import support

SCRIPT = """\
import sys, psutil, can_flower
from can_flower.training import compute
from server_app.runtimes import in_process

class Ready(in_process.ParallelGrid):
    def __init__(self, helpers):
        super().__init__(helpers)
        self.helpers[0].ready.result()
        print(self.helpers[0].process.pid, flush=True)

compute.available_cores, in_process.HELPER_BYTES, in_process.ParallelGrid = lambda: 2, 1, Ready
endless = {"training.threads": None, "method.name": "finetune", "training.rounds": 100_000}
can_flower.run(sys.argv[1], endless, runtime="in-process")
"""


def ready_grid():
    grid = in_process.ParallelGrid(1)
    wait_for(lambda: grid._idle, "the helper")
    return grid


def test_a_helper_changes_no_weight_even_if_it_dies_in_a_message(config, reference, tmp_path, monkeypatch, capsys):
    futures, submit = [], Helper.submit

    def die_in_the_ninth(helper, message, node_config):
        if len(futures) == 8:
            psutil.Process(helper.process.pid).suspend()
        futures.append(submit(helper, message, node_config))
        if len(futures) == 9:
            helper.process.kill()
        return futures[-1]

    monkeypatch.setattr(Helper, "submit", die_in_the_ninth)

    with closing(ready_grid()) as grid:
        support.train(config, tmp_path, grid=grid)

    assert len(futures) == 9 and futures.pop().exception()
    assert not any(future.result().has_error() for future in futures)
    assert "train" in {future.result().metadata.message_type for future in futures}
    assert capsys.readouterr().err.count("has died") == 1
    assert support.weights(tmp_path) == support.weights(reference)


def test_a_helper_that_dies_half_way_through_a_reply_fails_its_message():
    helper = Helper()
    helper.ready.result()

    # It announces a reply of a megabyte on the pool's pipe, and sends none of it.
    half = "import os, sys; os.write(sys._getframe(1).f_locals['result_queue']._writer.fileno(), b'\\0\\x10\\0\\0')"
    future = helper._pool.submit(exec, f"{half}; os._exit(1)")

    assert isinstance(future.exception(timeout=120), BrokenProcessPool)
    helper.stop()
    assert helper.process.exitcode == 1


def test_a_run_has_helpers_by_default_and_leaves_none(config, tmp_path, monkeypatch, capsys):
    seen, deliver = set(), in_process.InProcessGrid.deliver

    def look(grid, message):
        seen.update(psutil.Process(helper.process.pid) for helper in grid.helpers)
        return deliver(grid, message)

    monkeypatch.setattr(compute, "available_cores", lambda: 2)
    monkeypatch.setattr(in_process, "HELPER_BYTES", 1)
    monkeypatch.setattr(in_process.InProcessGrid, "deliver", look)

    support.train(config, tmp_path, "training.threads=null", "method.name=finetune", "tasks.count=1")

    assert len(seen) == 1 and not seen.pop().is_running()
    assert "has died" not in capsys.readouterr().err


def test_a_helper_does_not_run_the_users_script_again_and_ends_when_that_is_killed(config, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    command, environment = [sys.executable, "script.py", config], os.environ | {"PYTHONPATH": str(support.ROOT)}

    with subprocess.Popen(command, cwd=tmp_path, env=environment, stdout=subprocess.PIPE) as script:
        try:
            helper = psutil.Process(int(script.stdout.readline()))
        finally:
            script.kill()

    wait_for(lambda: not helper.is_running() or helper.status() == psutil.STATUS_ZOMBIE, "the helper to end")
    assert len(list((tmp_path / "runs").iterdir())) == 1


@pytest.mark.parametrize(
    ("overrides", "gigabytes", "helpers"),
    [
        ({}, (64, 64), 4),  # Five sites of three threads.
        ({"federation.sites": 50}, (64, 64), 15),
        ({"federation.sites": 50}, (7, 64), 3),
        ({"federation.sites": 50}, (64, 7), 2),  # The run itself is left as much as a helper.
        ({"federation.sites": 1}, (64, 64), 0),
        ({"training.threads": 1}, (64, 64), 0),
        ({"method.name": "tests.support.probe:SERVER_HALF"}, (64, 64), 0),
    ],
    ids=str,
)
def test_helpers_fill_sixteen_cores_as_far_as_memory_allows(monkeypatch, overrides, gigabytes, helpers):
    monkeypatch.setattr(compute, "available_cores", lambda: 16)
    free, limit = gigabytes
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=free * 2**30))
    monkeypatch.setattr(in_process, "memory_limit", lambda: limit * 2**30)
    settings = build([{"federation.sites": 5} | overrides])

    assert in_process.helper_count(settings, support.CPU) == helpers


def test_the_largest_site_gets_its_message_first(config, tmp_path):
    rounds = {1: {}, 2: {}}

    class Watching(in_process.InProcessGrid):
        def deliver(self, message):
            reply, envelope = super().deliver(message), decode(message.content)[1]
            if envelope["round"]:
                rounds[envelope["round"]][envelope["site"]] = decode(reply.content)[0].values["examples"]
            return reply

    support.train(config, tmp_path, "method.name=finetune", "tasks.count=1", grid=Watching())

    for images in rounds.values():
        assert sorted(images) != list(images) == sorted(images, key=images.get, reverse=True)


def test_replies_that_are_not_wanted_yet_do_not_pile_up():
    with closing(ready_grid()) as grid:
        first, *others = grid.push_messages(Message(encode(Payload(), {}), 2, "query.exchange") for _ in range(9))

        (reply,) = grid.pull_messages([first])
        wait_for(lambda: grid._idle, "the helper to run out of work")

        # Two processes may be two messages ahead, which leaves six of the other eight.
        assert reply.metadata.reply_to_message_id == first and len(grid.unread) == 6
        assert [reply.metadata.reply_to_message_id for reply in grid.pull_messages(others)] == others
