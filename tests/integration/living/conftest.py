import pytest

from tests.integration.editing.conftest import command
from tests.support.living import World

__all__ = ["command"]


@pytest.fixture
def learnt(tmp_path, capsys):
    """Call it for a world whose run has learnt 12 red and 12 green pictures at each site."""

    def make(kind="deployed", *overrides):
        world = World(tmp_path, kind, *overrides).fill()
        world.train()
        capsys.readouterr()
        return world

    return make
