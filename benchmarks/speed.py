"""Time the usual way, the product and the limit on the same work. See docs/results.md.

python -m benchmarks.speed [--device cuda] [--data CIFAR100.npz] [--only local synthesis ...]
"""

import argparse
import json
import platform
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks import parts, whole
from benchmarks.parts import Figures
from benchmarks.workload import Workload
from can_flower.training.compute import Compute, available_cores

SECTIONS = ("local", "synthesis", "averaging", "task", "round", "sites", "images", "mini", "paper")


def measurements(arguments: argparse.Namespace, scratch: Path) -> Iterator[tuple[str, Callable[[], Figures]]]:
    device = arguments.device
    for model in arguments.models:
        workload = Workload.named(model, device, **{"training.compile": arguments.compile})
        brief = {"training.rounds": min(3, workload.settings.training.rounds)}
        repeats = 9 if model == "resnet18" else 25
        yield f"local {model}", partial(parts.local_training, workload, repeats)
        yield f"synthesis {model}", partial(parts.synthesis, workload, 5)
        if Compute.choose(workload.settings.training).bfloat16:
            in_float32 = Workload.named(model, device, **{"training.precision": "float32"})
            yield f"local {model} float32", partial(parts.local_training, in_float32, repeats)
            yield f"synthesis {model} float32", partial(parts.synthesis, in_float32, 5)
        yield f"averaging {model}", partial(parts.averaging, workload, 9)
        yield (
            f"task {model}",
            partial(
                whole.task,
                Workload.named(model, device, **brief),
                scratch / f"task-{model}",
                deployed=arguments.deployed,
            ),
        )
        if arguments.deployed:
            yield f"round {model}", partial(whole.deployed_round, workload, scratch / f"round-{model}")
    small = Workload.named("cnn", device)
    yield "sites", partial(whole.sites_scaling, small, scratch / "sites")
    yield "images", partial(whole.images_scaling, small, scratch / "images")
    if arguments.data:
        on_cifar = partial(whole.preset_runs, data=arguments.data.resolve(), device=device)
        yield "mini", partial(on_cifar, "cifar100-mini", folder=scratch / "mini")
        if device == "cuda":
            yield "paper", partial(on_cifar, "cifar100-5", folder=scratch / "paper")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--data", type=Path, help="CIFAR-100 for the sections mini and paper, which need it")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    parser.add_argument("--models", nargs="+", choices=("cnn", "resnet18"), default=("cnn", "resnet18"))
    parser.add_argument("--no-deployment", dest="deployed", action="store_false")
    parser.add_argument("--compile", action="store_true", help="set training.compile")
    parser.add_argument("--json", type=Path, default=Path("runs/speed.json"))
    arguments = parser.parse_args()

    compute = Compute.choose(Workload.named("cnn", arguments.device).settings.training)
    hardware = f"{platform.machine()}, {available_cores()} cores, {compute}, torch {torch.__version__}"
    report: dict[str, object] = {"hardware": hardware}
    print(hardware)
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        for name, measure in measurements(arguments, Path(scratch)):
            if name.split()[0] in arguments.only:
                report[name] = figures = measure()
                print(name, *(f"  {key:<36}{value:10,.2f}" for key, value in figures.items()), sep="\n", flush=True)
                arguments.json.write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
