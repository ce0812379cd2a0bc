"""CUDA graphs, on the pretend GPU, which replays the recorded kernels and no Python."""

import pytest
import torch

from can_flower.config import TrainingSettings
from can_flower.errors import InputError
from can_flower.training.compute import Compute
from can_flower.training.graphs import Graphed
from tests import support
from tests.support.bench import settings_of
from tests.support.grids import Counting
from tests.support.pretend_gpu import DeviceFault, pretend_gpus

SMALL = ("tasks.classes=[[red,green],[blue,pink]]", "federation.sites=1", "training={rounds: 1, epochs: 2}")
STEPS = ("method.synthesis={warmup_rounds: 0, rounds: 2, steps: 4, reference_steps: 4}", "method.profile_steps=4")
ADDITIONS = ("method.feature_weight=1", "method.real_distillation=1", "training.logit_adjustment=true")


def graphed(step, *generators):
    return Graphed(step, Compute.choose(TrainingSettings(device="cuda", graphs=True)), *generators)


def test_a_replay_takes_new_inputs_and_runs_no_python():
    calls = []

    def step(values):
        calls.append(len(values))
        return (values.sum() * len(calls),)

    with pretend_gpus() as gpus:
        run = graphed(step)
        results = [
            run(torch.full([length], 10.0**row, device="cuda"))[0] for row, length in enumerate([1] * 4 + [2, 1])
        ]

        # The third call is recorded, with the factor 3. The fifth has another shape, and is the fourth to run.
        assert [each.item() for each in results] == [1, 20, 300, 3_000, 80_000, 300_000] and gpus.replays == 3


@pytest.mark.parametrize(
    "step",
    [
        lambda: (torch.ones(1, device="cuda").item(),),
        lambda: (torch.ones(1).pin_memory().to("cuda", non_blocking=True),),
        lambda: (torch.rand(1, generator=torch.Generator("cuda"), device="cuda"),),
    ],
    ids=["a wait", "a copy", "an unknown generator"],
)
def test_the_pretend_gpu_refuses_to_record(step):
    with pretend_gpus():
        run = graphed(step)
        run(), run()
        with pytest.raises(DeviceFault, match="graph"):
            run()


@pytest.mark.parametrize(
    "extra",
    [
        pytest.param(ADDITIONS, id="additions"),
        pytest.param(["method.replay_views=0", "method.one_pass=false"], id="no views", marks=pytest.mark.slow),
        pytest.param(["training.precision=bfloat16", "training.batch_size=24"], id="bfloat16", marks=pytest.mark.slow),
        pytest.param(["model.name=acgan", "method.name=can-plus"], id="dropout", marks=pytest.mark.slow),
    ],
)
def test_graphs_change_no_bit_of_a_run(config, tmp_path, extra):
    for graphs in ("false", "true"):
        with pretend_gpus() as gpus:
            grid, device = Counting(gpus), ("training.device=cuda", f"training.graphs={graphs}")
            support.train(config, tmp_path / graphs, *SMALL, *STEPS, *extra, *device, grid=grid)

    assert gpus.replays > 12 and max(map(len, grid.waits["round"])) <= 5
    assert support.weights(tmp_path / "true") == support.weights(tmp_path / "false")


@pytest.mark.parametrize("changes", [{"method.name": "lwf"}, {"model.name": "timm/x"}, {"training.compile": True}])
def test_graphs_are_refused_for_steps_that_are_not_known_to_replay(changes):
    with pytest.raises(InputError, match=r"training\.graphs is for can"):
        settings_of("can", **{"training.graphs": True} | changes)
