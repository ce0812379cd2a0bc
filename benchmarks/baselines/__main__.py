"""Four baselines against ``finetune`` on MNIST, each under its own paper's protocol. See docs/results.md.

python -m benchmarks.baselines MNIST.npz [KEY=VALUE ...] [--only fot ...] [--seeds 0 1 2] [--validation]
"""

import argparse
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.baselines.digits import Mnist, write_pairs, write_permuted
from benchmarks.baselines.drawings import drawn_by, quality
from benchmarks.running import finished_run
from can_flower.evaluation.metrics import mean_and_std
from server_app.runs.results import results_of


class Protocol(NamedTuple):
    """How a paper lays out its images, and what it scores. The settings are in the method's YAML file."""

    write: Callable[[Path, Mnist], None]
    figure: str = "final_accuracy"


PROTOCOLS = {
    "ewc": Protocol(partial(write_permuted, own_heads=False)),
    "fot": Protocol(partial(write_permuted, own_heads=True), "final_task_id_accuracy"),
    "af-fcl": Protocol(write_pairs),
    "fedcil": Protocol(write_pairs),
}


def compare(baseline: str, mnist: Mnist, seeds: Sequence[int], overrides: Sequence[str]) -> dict[str, list[float]]:
    """Return each figure by seed. Of the overrides, ``finetune`` does not get those of the method's options."""
    protocol = PROTOCOLS[baseline]
    config = str(Path(__file__).with_name(f"{baseline}.yaml"))
    methods = {"finetune": [each for each in overrides if not each.startswith("method.")], baseline: overrides}
    figures: dict[str, list[float]] = {}
    with TemporaryDirectory() as scratch:
        images = Path(scratch, "images")
        protocol.write(images, mnist)
        for method, own in methods.items():
            for seed in seeds:
                words = [f"data.path={images}", f"method.name={method}", f"seed={seed}", *own]
                run = finished_run(Path(scratch, f"{method}-{seed}"), config, words)
                measured = {method: results_of(run, "finished")[protocol.figure]}
                if method == "fedcil":
                    measured |= quality(drawn_by(run), mnist)
                for name, value in measured.items():
                    figures.setdefault(name, []).append(value)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--only", nargs="+", choices=PROTOCOLS, default=list(PROTOCOLS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--validation", action="store_true", help="score on training images that no site has")
    arguments = parser.parse_args()

    mnist = Mnist.read(arguments.data, validation=arguments.validation)
    table = {each: compare(each, mnist, arguments.seeds, arguments.overrides) for each in arguments.only}
    print("| Protocol | Figure | Mean | By seed |\n|---|---|---|---|")
    for baseline, figures in table.items():
        for name, values in figures.items():
            print(f"| {baseline} | {name} | {mean_and_std(values)} |", *(f"{each:.1f}" for each in values), "|")


if __name__ == "__main__":
    main()
