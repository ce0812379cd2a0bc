import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import can_flower
from can_flower.errors import FederationError, InputError
from can_flower.head import gaussian
from server_app.runs.directory import RunDirectory
from tests import support

BRIEF = {"method.name": "finetune", "training.rounds": 1, "tasks.count": 1}


def test_python_values_mean_what_they_do_in_a_file(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("numbered.npz", **{key: each for key, each in support.arrays().items() if key != "class_names"})
    overrides = {
        "method": {"name": "lwf"},
        "data": {"path": Path("numbered.npz"), "augmentation": {"flip": np.False_}, "mean": np.full(3, 0.5)},
        "tasks.classes": [(0, np.int64(1)), range(2, 4)],
        "training.lr": np.float32(0.1),
        "training.rounds": np.int64(1),
        "training.clip": None,
        "model.frozen": True,
    }

    results = can_flower.run(config, overrides, runtime="in-process")

    (out,) = (tmp_path / "runs").iterdir()
    settings = RunDirectory.open(out).manifest.settings
    assert results == support.results(out) and results["tasks"] == [["0", "1"], ["2", "3"]]
    assert (settings.training.lr, settings.training.clip, settings.data.mean) == (0.1, None, (0.5, 0.5, 0.5))
    assert settings.model.frozen and not settings.data.augmentation.flip


def test_calls_agree_wherever_they_come_from_and_leave_torch_as_it_was(config, tmp_path, request):
    def run(name):
        return can_flower.run(config, BRIEF, out=tmp_path / name, runtime="in-process")

    async def in_a_loop():
        with torch.no_grad():
            return run("loop")

    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(3)
    state = torch.get_rng_state()

    asyncio.run(in_a_loop())
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, ["one", "two"]))

    assert torch.get_rng_state().equal(state) and torch.get_num_threads() == 3
    assert len({support.weights(tmp_path / name) for name in ("loop", "one", "two")}) == 1


def test_an_edited_method_file_is_read_again(config, tmp_path):
    for word in ("first", "and then the second"):
        (tmp_path / "mine.py").write_text(
            "from server_app.methods import Method\n"
            "from strategies.continual import ContinualStrategy\n"
            "class Strategy(ContinualStrategy):\n"
            f"    def before_task(self): raise ValueError({word!r})\n"
            "mine = Method(strategy=Strategy)\n"
        )
        with pytest.raises(FederationError, match=word):
            overrides = BRIEF | {"method.name": f"{tmp_path}/mine.py:mine"}
            can_flower.run(config, overrides, out=tmp_path / word, runtime="in-process")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"runtime": "local"}, "'ray' or 'in-process'"),
        ({"config": {"seed": 1}}, "goes in overrides"),
        ({"overrides": ["seed=1"]}, "must be a dict"),
        ({"overrides": {"training.rouns": 1}}, "The nearest is 'training.rounds'"),
        ({"overrides": {"training.rounds": True}}, "training.rounds: "),
        ({"overrides": {"tasks.classes": [{"a", "b"}]}}, "tasks.classes takes .* not this set"),
        ({"overrides": {"training.lr": 1, "training": {"lr": 2}}}, "training.lr is given twice"),
    ],
)
def test_a_mistake_is_an_exception_and_leaves_nothing(arguments, message, tmp_path):
    with pytest.raises(InputError, match=message):
        can_flower.run(**{"config": "demo", "out": tmp_path / "run"} | arguments)

    assert not list(tmp_path.iterdir())


def test_importing_the_package_is_light():
    script = "import can_flower, sys; print(*{'torch', 'flwr', 'ray', 'server_app'} & sys.modules.keys())"

    assert subprocess.check_output([sys.executable, "-c", script], cwd=support.ROOT) == b"\n"


@pytest.mark.parametrize("backend", [torch.backends.cuda, torch.backends.mkldnn], ids=["TF32", "bfloat16"])
def test_a_scripts_lower_precision_reaches_no_sum_and_is_there_afterwards(config, tmp_path, monkeypatch, backend):
    lower, in_sums = "tf32" if backend is torch.backends.cuda else "bf16", set()

    def measure(*arguments, real=gaussian.measure):
        in_sums.add(backend.matmul.fp32_precision)
        return real(*arguments)

    monkeypatch.setattr(gaussian, "measure", measure)
    backend.matmul.fp32_precision = lower
    try:
        can_flower.run(config, {"method.name": "closed-form"}, out=tmp_path, runtime="in-process")
        assert (in_sums, backend.matmul.fp32_precision) == ({"ieee"}, lower)
    finally:
        torch.set_float32_matmul_precision("highest")
