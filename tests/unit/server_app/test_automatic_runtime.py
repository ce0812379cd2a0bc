"""Which runtime a simulation gets when the user names none."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from can_flower.methods.table import method_of
from server_app.runtimes import automatic, in_process, simulation
from server_app.settings.reading import load_settings
from tests import support


@pytest.mark.parametrize(
    ("method", "device", "helpers", "expected"),
    [
        ("closed-form", "cpu", 2, in_process),
        ("closed-form", "cpu", 0, simulation),  # In-process, two of the three sites that could work at once would wait.
        ("closed-form", "cuda", 2, simulation),
        ("finetune", "cpu", 2, simulation),
    ],
)
def test_ray_is_left_out_only_where_it_gains_nothing(monkeypatch, method, device, helpers, expected):
    monkeypatch.setattr("can_flower.training.compute.available_cores", lambda: 3)
    monkeypatch.setattr(in_process, "helper_count", lambda *_: helpers)
    for runtime in (in_process, simulation):
        monkeypatch.setattr(runtime, "open_grid", lambda _, runtime=runtime: runtime)
    settings = load_settings("demo", [f"method.name={method}", "federation.sites=3", "training.threads=1"])
    compute, trainer = replace(support.CPU, device=torch.device(device)), SimpleNamespace(method=method_of(settings))

    assert automatic.open_grid(SimpleNamespace(settings=settings, compute=compute, trainer=trainer)) is expected
