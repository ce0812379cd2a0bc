"""The tuned code against the plain code in benchmarks/usual.py, on each device."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load

from benchmarks import usual
from benchmarks.workload import Workload
from can_flower.models.classifier import freeze
from can_flower.training.compute import Compute
from server_app.runtimes import simulation
from server_app.settings.reading import load_settings
from server_app.training import actions
from strategies.methods.can import Synthesis
from tests import support
from tests.support.bench import strategy_of

DEVICES = ["cpu", support.CUDA]
ALL_OFF = dict.fromkeys(
    ["training.channels_last", "training.fused", "training.fold_batch_norm", "method.replay_views"], 0
)

# With whole batches and no augmentation, the two ways draw nothing that matters at random.
EXACT = {
    "data.augmentation.padding": 0,
    "data.augmentation.flip": False,
    "data.augmentation.brightness": 0,
    "method.buffer_size": 20,
    "method.replay_views": 1,
    "training.epochs": 3,
    "training.threads": 1,
    "training.precision": "float32",
    "training.tf32": False,
    "training.autotune": False,  # Or a GPU's batch is filled up with repeats.
}


def prepare(device, **changes):
    workload = replace(Workload.named("cnn", device, **EXACT | changes), images=20)
    return workload, Compute.choose(workload.settings.training).activate()


def flat(model):
    return torch.cat([each.detach().flatten() for each in model.parameters()])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("changes", "tolerance"), [({}, 0.01), (ALL_OFF, 0.01), ({"training.precision": "bfloat16"}, 0.2)], ids=str
)
def test_three_steps_with_replay_move_the_weights_alike(device, changes, tolerance):
    workload, compute = prepare(device, **changes)
    plain = usual.train_client(workload.model(10), workload.model(5), *workload.pictures(), workload.settings)
    learner = workload.learner(compute)

    learner.train()

    assert (flat(learner.model) - flat(plain)).norm() < tolerance * (flat(plain) - flat(workload.model(10))).norm()


@pytest.mark.parametrize("device", DEVICES)
def test_the_synthesis_loss_and_its_gradient_agree(device):
    workload, compute = prepare(device)
    server, *others = (workload.model(10) for _ in range(4))
    for model in others:
        torch.nn.init.normal_(model.head.weight)
    *experts, reference = others
    plain = usual.Synthesis(server, experts, workload.settings)
    frozen = [freeze(expert, compute) for expert in experts]
    fast = Synthesis(strategy_of(workload.settings, server, compute), frozen * 5)
    plain.reference, fast.frozen_reference = reference, freeze(reference, compute)
    labels, spans = fast.labels_of(0)
    images = torch.randn(len(labels), 3, 16, 16, device=device, requires_grad=True)

    losses = [plain.loss(images, labels), fast.loss(images, labels, spans)]

    torch.testing.assert_close(*losses, rtol=1e-4, atol=0)
    expected, got = (torch.autograd.grad(loss, images)[0] for loss in losses)
    assert (got - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("device", [support.CUDA])
@pytest.mark.parametrize("precision", support.PRECISIONS)
@pytest.mark.parametrize(
    "extra",
    ["seed=0", "data.resident_megabytes=0", "training.compile=true", "training.graphs=true", "model.name=resnet18"],
)
def test_a_run_on_a_gpu_learns(config, tmp_path, device, precision, extra):
    compute = (f"training.device={device}", f"training.precision={precision}")

    results = support.train(config, tmp_path, *compute, "method.name=can-plus", extra)

    assert results["final_accuracy"] > 50


@pytest.mark.parametrize("device", [support.CUDA])
def test_rays_sites_share_the_gpu(config, tmp_path, capsys, device):
    settings = load_settings(str(config), [f"training.device={device}", "training.precision=bfloat16"])

    actions.run(settings, tmp_path, simulation.open_grid)

    assert "Each simulated site works on cuda" in capsys.readouterr().err
    assert all(tensor.isfinite().all() for tensor in load(support.weights(tmp_path)).values())


@pytest.mark.parametrize("device", [support.CUDA])
def test_a_graph_moves_the_weights_as_plain_steps_do(device):
    """Two of the six steps are plain, so a replay that did nothing would leave most of the movement out."""
    moved = []
    for graphs in (False, True):
        workload, compute = prepare(device, **{"training.epochs": 6, "training.graphs": graphs})
        learner = workload.learner(compute)
        learner.train()
        moved.append(flat(learner.model) - flat(workload.model(10)))

    assert (moved[1] - moved[0]).norm() < 0.02 * moved[0].norm()


@pytest.mark.parametrize("device", [support.CUDA])
def test_a_graph_synthesises_what_plain_steps_do(device):
    """Each replay must draw fresh shifts. Adam magnifies rounding, so the images agree only roughly."""
    images = []
    for graphs, steps in [(False, 2), (False, 8), (True, 8)]:
        changes = {"training.graphs": graphs, "method.synthesis.steps": steps, "data.augmentation.padding": 2}
        workload, compute = prepare(device, **changes)
        synthesis = Synthesis(strategy_of(workload.settings, workload.model(10), compute), [None] * 10)
        images.append(synthesis.generate(0)[0])
    early, plain, replayed = images

    assert (replayed - plain).norm() < 0.3 * (early - plain).norm()
