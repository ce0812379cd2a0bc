"""The figures of docs/results.md. It skips finished runs and resumes broken ones.

python -m benchmarks.defence CIFAR100.npz OFFICE_CALTECH_10 [--only PATTERN ...] [--out runs/defence]

A run is named METHOD/CASE/DEFENCE, such as can-plus/flipped/robust or closed-form/office-2/none.
A run of ``can-plus`` trains exactly as ``can`` does, so its trained head gives the figure of ``can``.
An honest run in which the defence changed no reply is not repeated without it, unless --only names that run itself.
"""

import argparse
import json
import random
import shutil
from fnmatch import fnmatch
from itertools import product
from pathlib import Path
from typing import Any

from can_flower.data.tasks import Task
from can_flower.models.classifier import Classifier
from can_flower.training.compute import Compute
from server_app.runs.directory import RunDirectory
from server_app.runs.state import MANIFEST
from server_app.runs.transactions import RESULTS
from server_app.runtimes import in_process
from server_app.settings.reading import load_settings
from server_app.training import actions
from server_app.training.evaluator import Evaluator, accuracy_of

KINDS = ("absent", "shuffled", "swapped", "flipped", "scaled", "inflated", "shifted")
SEEDS = (0, 1, 2)
TEST_SHARE = 0.3


def cases(cifar: Path, office: Path) -> dict[str, list[str]]:
    """Each one's preset and overrides. A seed draws another partition too."""
    mini = ["cifar100-mini", f"data.path={cifar}"]
    domains = ["office-caltech-mini", f"data.path={office}", "data.site_folders=true", "data.domains=false"]
    domains += ["tasks.domains=null", "tasks.count=2"]
    found = {kind: [*mini, f"bad_sites.kind={kind}"] for kind in KINDS}
    for dirichlet, seed in product((0.5, 0.1), SEEDS):
        drawn = [f"federation.dirichlet={dirichlet}", f"federation.partition_seed={2023 + seed}", f"seed={seed}"]
        found[f"dirichlet-{dirichlet}-{seed}"] = [*mini, *drawn]
    return found | {f"office-{seed}": [*domains, f"seed={seed}", f"data.order_seed={2023 + seed}"] for seed in SEEDS}


def domains_as_sites(source: Path, target: Path) -> None:
    for folder in sorted(source.glob("*/*/")):
        files = sorted(folder.iterdir())
        random.Random(0).shuffle(files)
        for index, file in enumerate(files):
            place = target / folder.parent.name / ("test" if index < TEST_SHARE * len(files) else "train") / folder.name
            place.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, place)


def finish(out: Path, preset: str, overrides: list[str]) -> dict[str, Any]:
    if not (out / MANIFEST).exists():
        return actions.run(load_settings(preset, overrides, Path.cwd()), out, in_process.open_grid)
    results = json.loads((out / RESULTS).read_bytes())
    return results if results["status"] == "finished" else actions.resume(out, {}, in_process.open_grid)


def under_trained_head(out: Path) -> float | None:
    run = RunDirectory.open(out)
    settings, task = run.manifest.settings, Task(run.manifest.tasks)
    model = Classifier(settings).load(run.network(str(run.checkpoint.model)).tensors())
    outcome = Evaluator(run, settings, Compute.choose(settings.training))._score_test_images(model, task)
    run.clear_cache()
    return accuracy_of(outcome.tally)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cifar", type=Path)
    parser.add_argument("office", type=Path)
    parser.add_argument("--only", nargs="+", default=["*"])
    parser.add_argument("--out", type=Path, default=Path("runs/defence"))
    arguments = parser.parse_args()
    if not (office := arguments.out / "office-sites").exists():
        domains_as_sites(arguments.office, office)

    print("| Run | Final accuracy | `can` | Replies changed | Suspects |\n|---|---|---|---|---|")
    every, untouched = cases(arguments.cifar, office), set()
    runs = list(product(("closed-form", "can-plus"), every, ("robust", "none")))
    for pattern, (method, case, defence) in product(arguments.only, runs):
        name = f"{method}/{case}/{defence}"
        if not fnmatch(name, pattern) or ((method, case) in untouched and name != pattern):
            continue
        preset, *overrides = every[case]
        overrides += [f"method.name={method}", f"federation.defence={defence}", "training.threads=1"]
        results = finish(out := arguments.out / name, preset, [*overrides, "report.html=false"])
        if defence == "robust" and not results["defended"]:
            untouched.add((method, case))
        can = f"{under_trained_head(out):.1f}" if method == "can-plus" else ""
        cells = [name, f"{results['final_accuracy']:.1f}", can, results["defended"] or "", results["suspects"] or ""]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
