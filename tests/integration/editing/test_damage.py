import errno
import io
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from can_flower import load_model
from can_flower.errors import InputError
from can_flower.storage.model_file import model_bytes, read_model
from server_app.runs.directory import RunDirectory
from server_app.runs.state import Checkpoint, read_document
from server_app.runs.verification import Inspection
from server_app.settings.reading import load_settings
from tests import support
from tests.integration.editing.common import content, flip

STORED = support.ROOT / "tests" / "stored"


@pytest.fixture(scope="module")
def full(config, tmp_path_factory):
    """A run with every kind of file."""
    out, options = tmp_path_factory.mktemp("full") / "run", ("method.name=cache", "training.rounds=1")
    support.train(config, out, *options, "federation.sites=1", "tasks.classes=[[red]]", "report.tensorboard=true")
    support.extend(out, "tasks.classes=[[blue]]", "report.html=true")
    return out


def test_verify_names_a_flipped_bit_in_any_file_and_any_file_that_is_missing(full, tmp_path, command):
    run, files = shutil.copytree(full, tmp_path / "run"), content(full)
    assert {name.partition("/")[0] for name in files} >= {"report.html", "sites", "tensorboard", "undo", "rounds.jsonl"}
    assert command("verify", run) == f"No damage found in {len(files)} files.\n"

    for name, data in files.items():
        flip(run / name)
        assert f"{run / name} is damaged" in command("verify", run, code=2)
        (run / name).unlink()
        assert Path(name).name in command("verify", run, code=2)
        (run / name).write_bytes(data)


def test_no_bit_of_a_model_file_or_a_document_goes_unchecked(tmp_path):
    model = model_bytes({"classes": ["a"]}, {"head.bias": torch.ones(1)})
    RunDirectory.create(tmp_path / "run", load_settings("demo", [], tmp_path)).record_files()
    checkpoint = (tmp_path / "run/checkpoint.json").read_bytes()

    for data, read in [(model, read_model), (checkpoint, lambda path: read_document(path, Checkpoint))]:
        (path := tmp_path / "file").write_bytes(data)
        read(path)
        for position in range(len(data)):
            for bits in (0x01, 0x29):  # The second turns a space into a tab.
                path.write_bytes(data[:position] + bytes([data[position] ^ bits]) + data[position + 1 :])
                with pytest.raises(InputError, match="damaged"):
                    read(path)


def test_a_model_that_was_copied_alone_loads_and_is_checked(closed, tmp_path, command):
    shutil.copy(closed / "model.safetensors", tmp_path)
    assert load_model(tmp_path).classes == command("classes", tmp_path).split() == ["red", "green", "blue", "pink"]

    flip(tmp_path / "model.safetensors")

    assert "model.safetensors is damaged" in command("predict", tmp_path, "a.png", code=2)


@pytest.mark.parametrize("name", ["model.safetensors", "manifest.json", "checkpoint.json"])
def test_a_damaged_file_stops_every_change(run, command, name):
    flip(run / name, (run / name).read_bytes().index(b"sha256") + 200)
    before = content(run)

    for verb, *rest in (["resume"], ["extend"], ["classes", "drop", "red"], ["withdraw", "site-1"]):
        assert f"{name} is damaged" in command(verb, run, *rest, code=2)
    assert content(run) == before


def test_a_change_does_not_take_damage_over(full, tmp_path, command):
    run = shutil.copytree(full, tmp_path / "run")
    (run / "tasks/1/model.safetensors").unlink()
    flip(run / "tasks/2/model.safetensors")

    command("resume", run)
    support.extend(run, "tasks.classes=[[pink]]", "report.html=false")

    said = command("verify", run, code=2)
    assert f"{run}/tasks/1/model.safetensors is missing" in said and f"{run}/tasks/2/model.safetensors is dam" in said


def test_a_damaged_log_is_named_and_a_run_goes_on_without_it(full, tmp_path, command):
    run = shutil.copytree(full, tmp_path / "run")
    flip(run / "rounds.jsonl")
    for verb in ("report", "extend"):
        assert "rounds.jsonl is damaged" in command(verb, run, code=2)

    (run / "rounds.jsonl").unlink()

    extension = ("tasks.classes=[[pink]]", "report.html=false", "--runtime", "in-process")
    assert "rounds.jsonl is missing" in command("extend", run, *extension)
    assert [line["task"] for line in support.rounds(run)] == [3]
    assert Inspection(run).faults == []


def test_without_its_checkpoint_a_run_is_left_alone(run, command):
    (run / "checkpoint.json").unlink()
    before = content(run)

    for verb in ("resume", "extend", "report", "verify"):
        assert "checkpoint.json is missing" in command(verb, run, code=2)
    assert content(run) == before and load_model(run).classes


def test_verify_says_what_it_cannot_check_in_an_old_run(tmp_path, command):
    run = shutil.copytree(STORED / "format-1", tmp_path / "run")

    said = command("verify", run)

    assert "without a checksum" in said and "manifest.json" in said and "objects" not in said
    assert not (run / ".lock").exists()
    for path in (run / "model.safetensors", next((run / "objects").iterdir())):
        flip(path)
        assert str(path) in command("verify", run, code=2)


def test_resume_gives_a_finished_old_run_its_checksums(tmp_path, command):
    run = shutil.copytree(STORED / "format-1", tmp_path / "run")

    command("resume", run)

    assert command("verify", run) == "No damage found in 10 files.\n"


def test_a_new_report_leaves_the_run_whole(run, command):
    before = content(run)

    command("report", run)

    assert {name: data for name, data in content(run).items() if name != "report.html"} == before
    assert "without a checksum" not in command("verify", run)


def test_a_read_only_run_is_reported_elsewhere(run, closed, tmp_path, command, monkeypatch):
    def open_read_only(path, mode="r", *arguments, proceed=Path.open, **named):
        if "w" in mode and (path.is_relative_to(run) or path.is_relative_to(closed)):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return proceed(path, mode, *arguments, **named)

    monkeypatch.setattr(Path, "open", open_read_only)

    assert "--out FILE" in command("report", run, code=2)
    assert command("report", run, "--out", tmp_path / "one.html") == f"{tmp_path}/one.html\n"
    assert "Cannot write" in command("report", run, closed, "--out", tmp_path / "both.html")
    assert b'id="final"' in (tmp_path / "one.html").read_bytes() and (tmp_path / "both.html").exists()
    assert "not an .html file" in command("report", run, "--out", run / "results.json", code=2)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="no full device")
def test_output_to_a_full_disk_is_a_failure():
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with Path("/dev/full").open("w") as full:
        arguments = [sys.executable, "-m", "server_app", "methods"]
        ended = subprocess.run(arguments, stdout=full, stderr=subprocess.PIPE, text=True, env=environment)

    assert ended.returncode == 1 and ended.stderr == "Error: [Errno 28] No space left on device\n"


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="no full device")
def test_predictions_that_fit_the_buffer_fail_on_a_full_disk_too(closed, tmp_path, command, monkeypatch):
    support.write_class(tmp_path, support.pictures("red", 1))
    with Path("/dev/full").open("wb", buffering=0) as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", io.TextIOWrapper(full))
        assert "No space left" in command("predict", closed, tmp_path, code=1)
