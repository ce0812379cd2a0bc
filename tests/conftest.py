import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings

from can_flower import offline
from can_flower.hosting import flower
from tests import support
from tests.support import stand_ins

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def offline_environment(tmp_path_factory):
    """Every process that a test starts inherits the switches, and a home that stops Ray's probe."""
    home = tmp_path_factory.mktemp("home")
    os.environ.update(offline.quiet_home(home), FLWR_HOME=str(home / "flwr"), HF_HUB_OFFLINE="1")
    os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    torch.set_num_threads(1)
    flower.allow_messages()


@pytest.fixture(scope="session")
def npz(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "shapes.npz"
    np.savez(path, **support.arrays())
    return path


@pytest.fixture(scope="session")
def config(npz):
    """A settings file for a CAN run of three tiny tasks."""
    path = npz.with_name("tiny.yaml")
    path.write_text(support.TINY.replace("HERE", str(path.parent)))
    return path


@pytest.fixture(scope="session")
def pretrained(config):
    """Call it with a method's name, and the stand-in that ``config`` names for that method is there."""
    makers = {"lander": (stand_ins.text_encoder, "text"), "dddr": (stand_ins.diffusion_model, "diffusion")}

    def provide(method):
        if method in makers:
            make, name = makers.pop(method)
            make(config.with_name(name))

    return provide


@pytest.fixture(scope="session")
def reference(config, tmp_path_factory):
    """That run, finished. Tests must not change it."""
    out = tmp_path_factory.mktemp("reference") / "run"
    support.train(config, out, "report.html=true")
    return out
