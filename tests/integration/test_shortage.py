"""Running out of memory stops a simulated run, which goes on with a lower batch size."""

import pytest
import torch

from can_flower.errors import FederationError, InputError
from can_flower.training import compute
from client_app.learners.base import Learner
from client_app.site import process_cache
from strategies.methods.can import Synthesis
from tests import support
from tests.support.grids import Counting, Hosts
from tests.support.pretend_gpu import pretend_gpus

BRIEF = ("tasks.classes=[[red,green]]", "training.epochs=1")
ON_A_GPU = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
ON_A_CPU = RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 4096 bytes.")


def limit(monkeypatch, site, error):
    """One site has room for eight images."""

    def loss(self, batch, proceed=Learner.loss):
        if self.job.site == site and self.settings.training.batch_size > 8:
            raise error
        return proceed(self, batch)

    monkeypatch.setattr(Learner, "loss", loss)


@pytest.mark.parametrize("error", [ON_A_GPU, ON_A_CPU], ids=["gpu", "cpu"])
def test_a_simulated_site_stops_the_run_and_a_lower_batch_size_finishes_it(config, tmp_path, monkeypatch, error):
    limit(monkeypatch, "site-2", error)

    with pytest.raises(FederationError, match=r"(?s)site-2 ran out.*lower training.batch_size \(now 16\)") as stop:
        support.train(config, tmp_path, "method.name=finetune", *BRIEF)

    assert ("data.resident_megabytes (now 2048)" in str(stop.value)) == (error is ON_A_GPU)
    assert support.results(tmp_path)["status"] == "failed"
    with pytest.raises(InputError, match=r"cannot change training\.batch_size"):
        support.resume(tmp_path, "training.batch_size=32")
    assert support.resume(tmp_path, "training.batch_size=8")["status"] == "finished"
    assert [len(line["sites"]) for line in support.rounds(tmp_path)] == [3, 3]
    with pytest.raises(InputError, match=r"cannot change training\.batch_size"):
        support.resume(tmp_path, "training.batch_size=4")


def test_so_does_the_servers_synthesis(config, tmp_path, monkeypatch, capsys):
    sizes = []

    def run(self, proceed=Synthesis.run):
        sizes.append(self.schedule.batch_size)
        if self.schedule.batch_size > 8:
            raise ON_A_GPU
        return proceed(self)

    monkeypatch.setattr(Synthesis, "run", run)

    with pytest.raises(FederationError, match=r"method.synthesis.batch_size \(now 18\)"):
        support.train(config, tmp_path, *BRIEF)

    support.resume(tmp_path, "method.synthesis.batch_size=8")

    assert sizes[0] == 18 and set(sizes[1:]) == {8}
    assert "method.synthesis.batch_size is lower from here on" in capsys.readouterr().err


def test_a_deployed_site_is_only_dropped(config, tmp_path, monkeypatch):
    limit(monkeypatch, "south", ON_A_GPU)
    deployed = ("method.name=finetune", "data.source=folders", "data.path=null", "training.rounds=1")

    support.train(config, tmp_path / "run", *deployed, *BRIEF, grid=Hosts(tmp_path))

    assert support.rounds(tmp_path / "run")[0]["sites"] == ["north", "west"]


def test_caches_are_emptied_outside_the_rounds(config, tmp_path):
    with pretend_gpus() as gpus:
        grid = Counting(gpus)
        overrides = ("method.name=cache", "federation.sites=1", "training.rounds=1", "training.device=cuda")
        support.train(config, tmp_path, *overrides, *BRIEF, grid=grid)

    assert "empty_cache" not in grid.waits["round"][0] and grid.waits["end"][0][-1] == "empty_cache"
    assert gpus.waits[-1] == "empty_cache"  # The server's, after the task.


def test_a_run_that_fails_on_the_cpu_gives_back_what_its_sites_kept(config, tmp_path, monkeypatch):
    limit(monkeypatch, "site-1", ON_A_CPU)
    still_kept, clear = [], process_cache.clear

    def note():
        still_kept.append(bool(process_cache._slots))

    monkeypatch.setattr(process_cache, "clear", lambda: note() or clear())
    monkeypatch.setattr(compute, "give_back_freed_memory", note)

    with pytest.raises(FederationError, match="site-1 ran out"):
        support.train(config, tmp_path, "method.name=finetune", "training.device=cpu", *BRIEF)

    assert still_kept[-2:] == [True, False]
