import shutil

import pytest

from server_app.cli.main import execute
from tests import support
from tests.integration.editing.common import CLOSED


@pytest.fixture
def command(capsys):
    """Run a command, require its exit code, and give what it said."""

    def call(*arguments, code=0):
        capsys.readouterr()
        ended = execute([str(argument) for argument in arguments])
        output, errors = capsys.readouterr()
        assert ended == code, errors
        return output + errors

    return call


@pytest.fixture(scope="session")
def closed(config, tmp_path_factory):
    """A finished ``closed-form`` run of three sites whose shares are kept. Tests must not change it."""
    out = tmp_path_factory.mktemp("closed") / "run"
    support.train(config, out, *CLOSED, "method.keep_shares=true", "tasks.classes=[[red,green],[blue,pink]]")
    return out


@pytest.fixture
def run(closed, tmp_path):
    return shutil.copytree(closed, tmp_path / "run")
