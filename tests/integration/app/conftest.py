import shutil

import pytest

from tests import support
from tests.support.app import App

SETTINGS = ("method.name=closed-form", "tasks.count=1", "federation.sites=1", "method.minimum_count=1")


@pytest.fixture(scope="package")
def trained(config, tmp_path_factory):
    """A calibrated run on three colours, in which one red picture is filed as green."""
    root = tmp_path_factory.mktemp("site")
    support.write_folders(root / "data", ["blue", "green", "red"], train=40, test=4)
    (root / "data/train/red/000.png").rename(root / "data/train/green/wrong.png")
    support.write_class(root / "inbox", [*support.pictures("pink", 6), *support.pictures("blue", 2, seed=7)])
    settings = (
        *SETTINGS,
        f"data.path={root}/data",
        "data.calibration=0.3",
        "data.separate_copies=false",
    )
    support.train(config, root / "run", *settings)
    return root


@pytest.fixture
def root(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "site")


@pytest.fixture
def app(root):
    return App(root / "run", root / "data", root / "inbox")


def contents(*folders):
    """Every file but the hidden ones, with its bytes, and every folder."""
    paths = (
        path for folder in folders for path in folder.rglob("*") if "/." not in str(path.relative_to(folder.parent))
    )
    return {path: path.is_file() and path.read_bytes() for path in paths}
