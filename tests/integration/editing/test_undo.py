import errno
import math
import os
import shutil
from contextlib import suppress
from datetime import datetime
from functools import partial
from itertools import count
from types import SimpleNamespace

import pytest

from can_flower import console
from can_flower.errors import FederationError
from can_flower.messages import decode
from can_flower.storage.model_file import read_model
from server_app.editing import classes
from server_app.editing.edits import undo
from server_app.editing.withdrawal import withdraw
from server_app.runs.directory import RunDirectory, locked, opened
from server_app.runs.state import Stage
from server_app.runs.verification import verify
from server_app.runtimes.in_process import InProcessGrid
from tests import support
from tests.integration.editing.common import CLOSED, content, flip
from tests.support.grids import Hosts, Killed

STORED = support.ROOT / "tests" / "stored"
OPERATIONS = ("fsync", "link", "mkdir", "rename", "replace", "rmdir", "unlink")
MEAN_COLOUR = "from torch import nn\ndef build():\n    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())\n"


class Failing(InProcessGrid):
    def deliver(self, message):
        if decode(message.content)[1]["exchange"] == "moments":
            raise FederationError("The link is down.")
        return super().deliver(message)


def test_undo_gives_a_stored_run_back_byte_for_byte_with_its_sites_state(tmp_path, command):
    run = shutil.copytree(STORED / "site-state-1", tmp_path / "run")
    before, data = content(run), support.write_folders(tmp_path / "new", ["blue", "pink"], train=8, test=1)
    support.extend(run, f"data.path={data}", "report.html=true")
    extended = support.weights(run)
    (run / "notes.txt").write_text("mine")

    command("undo", run)

    assert content(run) == before | {"notes.txt": b"mine"}
    assert "nothing to undo" in command("undo", run, code=2)
    support.extend(run, f"data.path={data}")
    assert support.weights(run) == extended


def test_undo_gets_out_of_an_extend_that_failed_half_way(run, closed, command):
    with pytest.raises(FederationError, match="can-flower undo"):
        support.extend(run, "tasks.classes=[[cyan]]", grid=Failing())

    assert "can-flower undo" in command("extend", run, code=2)
    assert "not finished" in command("classes", run, "drop", "red", code=2)
    command("verify", run)
    command("undo", run)
    assert content(run) == content(closed)


def test_a_refused_extend_keeps_the_last_change_undoable(run, closed, command):
    command("classes", run, "drop", "red")
    command("extend", run, "data.path=/no/such", "--runtime", "in-process", code=2)
    (run / "checkpoint.json").unlink()

    command("undo", run)

    assert content(run) == content(closed)


def test_what_undo_keeps_takes_no_space_where_nothing_changed(run, command):
    command("classes", run, "rename", "blue", "bleu")

    shared = [*(run / "objects").iterdir(), run / "tasks/1/model.safetensors"]
    assert all(path.samefile(run / "undo" / path.relative_to(run)) for path in shared)


def test_a_file_system_without_hard_links_will_do(run, closed, command, monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "link", refuse)
    command("classes", run, "drop", "red")
    command("undo", run)

    assert content(run) == content(closed)


def test_undo_does_not_bring_back_a_damaged_run(run, command):
    command("classes", run, "drop", "red")
    flip(run / "undo/model.safetensors")
    before = content(run)

    assert "undo/model.safetensors is damaged" in command("undo", run, code=2)
    assert content(run) == before


def test_undo_says_that_deployed_sites_keep_their_own_state(config, tmp_path, command):
    deployed = ("data.path=null", "data.source=folders", "method.name=cache", "federation.sites=1", "training.rounds=1")
    support.train(config, tmp_path / "run", *deployed, "tasks.classes=[[red]]", grid=Hosts(tmp_path, ["north"]))
    command("classes", tmp_path / "run", "rename", "red", "rot")

    assert "deployed sites keep is not here" in command("verify", tmp_path / "run")
    assert "undo cannot restore it" in command("undo", tmp_path / "run")


@pytest.mark.parametrize("change", [["undo"], ["verify"], ["withdraw", "site-1"], ["classes", "drop", "red"]])
def test_no_change_is_made_while_a_server_works(run, command, change):
    with locked(run):
        assert "Another server" in command(change[0], run, *change[1:], code=2)


def begin_to_extend(path):
    with opened(path) as run:
        run.begin(Stage(settings=run.manifest.settings, tasks=[["cyan"]]))


@pytest.fixture(scope="module")
def small(config, tmp_path_factory):
    """The least run that every change applies to, with a change to undo. Its features are the mean colour."""
    root = tmp_path_factory.mktemp("small")
    (root / "net.py").write_text(MEAN_COLOUR)
    options = ("method.keep_shares=true", "federation.sites=2", f"model.name={root}/net.py:build")
    support.train(config, root / "run", *CLOSED, *options, "tasks.classes=[[red,green,blue]]")
    classes.rename(root / "run", "green", "vert")
    return root / "run"


CHANGES = {
    "merge": lambda run, backbone: classes.merge(run, "red", ["blue"], backbone),
    "withdraw": lambda run, backbone: withdraw(run, "site-2", backbone),
    "undo": lambda run, _: undo(run),
    "extend": lambda run, _: begin_to_extend(run),
}


def what_readers_see(path):
    run = RunDirectory.open(path)
    return read_model(path / "model.safetensors")[0], run.manifest, run.checkpoint, run.undoable


@pytest.mark.parametrize(("name", "fault"), [*((name, Killed) for name in CHANGES), ("withdraw", OSError)])
def test_a_fault_at_any_file_operation_leaves_the_old_run_or_the_new_one(small, tmp_path, monkeypatch, name, fault):
    """After a kill no operation works, so nothing can be cleared away. A full disk fails just one."""

    def attempt(failing):
        calls, run = count(), shutil.copytree(small, tmp_path / str(failing))

        def call(kind, operation, *arguments, **named):
            idle = kind in ("mkdir", "unlink") and not named and os.path.lexists(arguments[0]) == (kind == "mkdir")
            if not idle and failing <= (number := next(calls)) and (number == failing or fault is Killed):
                raise fault(errno.ENOSPC, "No space left on device")
            return operation(*arguments, **named)

        with monkeypatch.context() as patch, suppress(fault):
            for kind in OPERATIONS:
                patch.setattr(os, kind, partial(call, kind, getattr(os, kind)))
            CHANGES[name](run, f"{small.parent}/net.py:build")
        return run, next(calls)

    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(console, "datetime", SimpleNamespace(now=lambda zone: datetime(2030, 1, 1, tzinfo=zone)))
    changed, operations = attempt(math.inf)
    outcomes = [(what_readers_see(run), content(run)) for run in (small, changed)]
    seen = []
    for number in range(operations):
        run, _ = attempt(number)
        view = what_readers_see(run)
        verify(run)
        seen.append(outcomes.index((view, content(run))))

    assert set(seen) == {0, 1}
