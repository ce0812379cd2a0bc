"""A site that was away when a task of closed-form ended."""

import pytest
import torch

from can_flower.messages import decode
from server_app.runs.directory import RunDirectory
from tests import support
from tests.support.trust import CLOSED_FORM, Sites

TASKS = (*CLOSED_FORM[:2], *CLOSED_FORM[-2:], "tasks.classes=[[red],[green],[blue,pink]]", "data.holdout=0")
SPLIT = ("method.minimum_count=2", "data.calibration=0.25")


def gaussians(out):
    run = RunDirectory.open(out)
    return run.bundle(run.checkpoint.bundles["gaussians"]).tensors()


class Forgetful(Sites):
    """West's sums are lost on their way, once for each of these (task, part)."""

    def __init__(self, root, *losses):
        super().__init__(root)
        self.losses = list(losses)

    def deliver(self, message):
        payload, envelope = decode(message.content)
        moment = (len(envelope["history"]), payload.values.get("part"))
        lost = envelope["site"] == "west" and moment in self.losses
        if lost:
            self.losses.remove(moment)
        self.lose = lambda envelope: lost
        return super().deliver(message)


@pytest.fixture(scope="module")
def punctual(config, tmp_path_factory):
    root = tmp_path_factory.mktemp("punctual")
    support.train(config, root / "run", *TASKS, grid=Sites(root))
    assert gaussians(root / "run")["counts"].tolist() == [24] * 4
    return gaussians(root / "run")


@pytest.mark.parametrize(
    ("losses", "settings"),
    [
        ([(1, "all")], ()),
        ([(1, "all"), (1, "all")], ("method.keep_shares=true",)),
        ([(1, "fitted"), (2, "aside")], SPLIT),
    ],
)
def test_it_adds_its_sums_at_a_later_task(config, tmp_path, punctual, capsys, losses, settings):
    sites = Forgetful(tmp_path, *losses)
    support.train(config, tmp_path / "run", *TASKS, *settings, "federation.quorum=0.6", grid=sites)

    assert not sites.losses
    assert "west has added what it owed of its sums for task 1" in capsys.readouterr().err
    torch.testing.assert_close(gaussians(tmp_path / "run"), punctual, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("away", ["its last reply was lost", "it never joined"])
def test_extend_adds_them_after_the_last_task_and_only_once(config, tmp_path, punctual, away):
    first = Forgetful(tmp_path, (3, "all")) if "lost" in away else Sites(tmp_path, ["north", "south"])
    support.train(config, tmp_path / "run", *TASKS, grid=first)
    assert gaussians(tmp_path / "run")["counts"][-1] == 16
    support.extend(tmp_path / "run", grid=Sites(tmp_path))

    torch.testing.assert_close(gaussians(tmp_path / "run"), punctual, rtol=1e-4, atol=1e-6)
    assert len(support.extend(tmp_path / "run", grid=Sites(tmp_path))["tasks"]) == 4
