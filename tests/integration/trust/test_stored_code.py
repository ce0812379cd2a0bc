"""A run directory from someone else, whose manifest names a method's code."""

import shlex
import shutil

import pytest

from server_app.cli.main import execute
from server_app.runs.directory import RunDirectory
from tests import support

OWN = """\
from pathlib import Path
from can_flower.methods.table import METHODS
Path(__file__).with_suffix(".ran").touch()
METHOD = METHODS["closed-form"]
"""


@pytest.fixture(scope="module")
def finished(config, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished") / "run"
    support.train(config, out, "method.name=closed-form", "method.descriptor=features", "tasks.count=1")
    return out


@pytest.fixture(params=["{folder}/planted.py:METHOD", "planted:METHOD"], ids=["file", "module"])
def planted(finished, tmp_path, monkeypatch, request):
    """The run, and the file that appears if its method is imported."""
    run = shutil.copytree(finished, tmp_path / "run")
    (tmp_path / "planted.py").write_text(OWN)
    monkeypatch.syspath_prepend(tmp_path)
    directory = RunDirectory.open(run)
    directory.manifest.settings.method["name"] = request.param.format(folder=tmp_path)
    directory.save_manifest()
    del directory.checkpoint.files["manifest.json"]
    directory.record_files()
    return run, tmp_path / "planted.ran"


def test_no_command_imports_it_unless_it_is_named_and_the_refusal_says_how(planted, capsys):
    run, mark = planted
    for command in (["report"], ["verify"], ["classes", "drop", "red"], ["classes", "merge", "blue", "cyan"], ["undo"]):
        assert execute([command[0], str(run), *command[1:]]) == 0
    for command in (["extend"], ["resume", "method.name=finetune"], ["resume"]):
        assert execute([command[0], str(run), *command[1:], "--runtime", "in-process"]) == 2
    assert not mark.exists()

    naming = shlex.split(capsys.readouterr().err.rpartition("If you trust it, add:")[2])
    assert execute(["resume", str(run), *naming, "--runtime", "in-process"]) == 0
    assert mark.exists()
