"""Which device each party takes and what it says, and how many processes share a GPU."""

import pytest
import torch

from can_flower.config import TrainingSettings
from can_flower.errors import InputError
from can_flower.training import compute
from can_flower.training.compute import Compute
from server_app.runtimes import simulation
from server_app.training.memory import site_gpu_bytes
from tests.support import bench
from tests.support.pretend_gpu import pretend_gpus

OLD_DRIVER = "The NVIDIA driver on your system is too old (found version 11040)"
MISFITS = [
    (AssertionError("Torch not compiled with CUDA enabled"), "Torch not compiled with CUDA enabled"),
    (RuntimeError(f"{OLD_DRIVER}. Please update your GPU driver."), OLD_DRIVER),
    (RuntimeError("CUDA error: no kernel image is available\nSearch for"), "CUDA error: no kernel image is available"),
]


def chosen(name):
    return Compute.choose(TrainingSettings(device=name, threads=1, precision="float32"))


def failing_launches(monkeypatch, error):
    def ones(*shape, device):
        raise error

    monkeypatch.setattr(compute, "has_gpu", lambda: True)
    monkeypatch.setattr(torch, "ones", ones)


def test_a_party_says_its_device_and_why(monkeypatch):
    with pretend_gpus(2):
        assert str(chosen("auto")) == "cuda:0 (pretend GPU, float32; a GPU was found)"
        assert str(chosen("cuda:1")) == "cuda:1 (pretend GPU, float32; as set)"
        assert str(chosen("cpu")) == "cpu (1 thread, float32; as set)"
        with pytest.raises(InputError, match="but 2 GPUs are visible"):
            chosen("cuda:2")
    monkeypatch.setattr(compute, "has_gpu", lambda: False)

    assert str(chosen("auto")) == "cpu (1 thread, float32; no GPU was found)"


@pytest.mark.parametrize(("error", "cause"), MISFITS)
def test_a_gpu_that_torch_does_not_fit_is_named(monkeypatch, error, cause):
    failing_launches(monkeypatch, error)
    fault = f"torch {torch.__version__} cannot use the GPU: {cause}"

    assert str(chosen("auto")) == f"cpu (1 thread, float32; {fault})"
    with pytest.raises(InputError) as refusal:
        chosen("cuda")
    assert str(refusal.value) == f"The device is 'cuda', but {fault}."


def test_a_full_gpu_is_no_reason_to_take_the_cpu(monkeypatch):
    failing_launches(monkeypatch, RuntimeError("CUDA error: out of memory"))

    with pytest.raises(RuntimeError, match="out of memory"):
        chosen("auto")


@pytest.mark.parametrize(
    ("name", "count", "gigabytes", "expected"),
    [
        ("cpu", 2, 80, (16, 0)),
        ("cuda", 1, 80, (5, 1)),
        ("auto", 4, 80, (16, 4)),
        ("cuda", 2, 24, (4, 2)),
        ("cuda:0", 2, 24, (2, 0)),
        ("cuda:1", 2, 8, (1, 0)),
    ],
)
def test_rays_processes_fit_the_cores_the_gpus_and_their_memory(monkeypatch, name, count, gigabytes, expected):
    """A site of the small CNN is allowed a little over 1 + 2 + 2 GiB. So 24 hold four, less two for the server."""
    monkeypatch.setattr("can_flower.training.compute.available_cores", lambda: 16)
    settings = bench.settings_of("can", **{"federation.sites": 50, "training.threads": 1, "training.device": name})
    with pretend_gpus(count, gigabytes):
        compute = Compute.choose(settings.training)
        model = compute.place(bench.model_of(settings, 2))

        assert simulation.actors_and_gpus(settings, model, compute.device) == expected


def test_a_sites_allowance_grows_with_the_maps_of_its_batches():
    """An image leaves 3·64² numbers of input, and each stage 16·64², 32·32², 64·16² and 128·16² twice."""
    settings = [bench.settings_of("can", **{"data.image_size": 64, "training.batch_size": n}) for n in (1000, 2000)]
    small, large = (site_gpu_bytes(each, bench.model_of(each, 2)) for each in settings)

    assert large - small == pytest.approx(3 * 1000 * 4 * (12_288 + 2 * 147_456), rel=0.01)
