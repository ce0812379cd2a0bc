"""The defence under masks, with the defaults of the preset ``dinov2``. See docs/results.md.

python -m benchmarks.masked_defence GROCERY OFFICE_CALTECH_10 [--only five twelve honest] [--seeds 3]

The partitions' seeds begin at ``FIRST_SEED``. None of those played a part in choosing a threshold.
"""

import argparse
import shutil
from collections.abc import Iterator, Sequence
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.defence import KINDS, TEST_SHARE
from benchmarks.features import Described, described
from can_flower.data.partition import partition

FIRST_SEED = 7000
BAD_SITE = "site-1"
GROUPS = {"federation.sites": 12, "federation.group_size": 3}

Overrides = dict[str, Any]


def split(pictures: Described, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the numbers of the training and the test pictures: the folder's own split, or else a random one."""
    test = pictures.parts == "test"
    if not test.any():
        test = np.random.RandomState(seed).random(len(test)) < TEST_SHARE
    return np.flatnonzero(~test), np.flatnonzero(test)


def partitioned(pictures: Described, seed: int, out: Path) -> Overrides:
    """Return the settings that deal all the pictures out with label skew."""
    path = pictures.write_npz(*split(pictures, seed), out / "pictures.npz")
    return {"data.path": path, "federation.partition_seed": seed, "data.order_seed": seed}


def by_domain(pictures: Described, sites_each: int, seed: int, out: Path) -> Overrides:
    """Return the settings of sites that each hold a part of one domain, with label skew within a domain."""
    shutil.rmtree(root := out / "sites", ignore_errors=True)
    train, test = split(pictures, seed)
    for domain in np.unique(pictures.parts):
        own = train[pictures.parts[train] == domain]
        for index, rows in enumerate(partition(pictures.classes[own], sites_each, 0.5, seed)):
            pictures.write_folders(own[rows], root / f"{domain}-{index}" / "train")
        pictures.write_folders(test[pictures.parts[test] == domain], root / f"{domain}-0" / "test")
    return {"data.path": root, "data.site_folders": True, "data.order_seed": seed}


def bad_site(data: dict[str, Described], sites: Overrides, kinds: Sequence[str], seeds: int, out: Path) -> None:
    """Print, for each kind, each seed's accuracy less that without the site, and whether the site was named."""
    print(f"| Data | Kind | Accuracy, against `absent` | {BAD_SITE} named | Others named |")
    for name, pictures in data.items():
        runs: dict[str, list[dict[str, Any]]] = {kind: [] for kind in kinds}
        for seed, kind in product(range(FIRST_SEED, FIRST_SEED + seeds), kinds):
            overrides = partitioned(pictures, seed, out) | sites | {"bad_sites.kind": kind}
            runs[kind].append(pictures.run(overrides, out / "run"))
        absent = np.array([each["final_accuracy"] for each in runs["absent"]])
        for kind, results in runs.items():
            accuracies = np.array([each["final_accuracy"] for each in results])
            figures = map("{:.1f}".format, absent) if kind == "absent" else map("{:+.1f}".format, accuracies - absent)
            suspects = [[BAD_SITE in suspect.split(" + ") for suspect in each["suspects"]] for each in results]
            named = ", ".join("yes" if any(each) else "no" for each in suspects)
            others = sum(each.count(False) for each in suspects)
            print(f"| {name} | {kind} | {', '.join(figures)} | {named} | {others} |", flush=True)


def honest_cases(data: dict[str, Described], out: Path) -> Iterator[tuple[str, Described, Overrides]]:
    """Yield twenty federations of honest sites, each with a seed of its own."""
    seeds = iter(range(FIRST_SEED + 100, FIRST_SEED + 120))
    for name, dirichlet, sites in product(
        data, (0.5, 0.1), ({"federation.sites": 5}, GROUPS, {"federation.sites": 30})
    ):
        skew = sites | {"federation.dirichlet": dirichlet, "tasks.count": 2}
        yield f"{name} {skew}", data[name], partitioned(data[name], next(seeds), out) | skew
    for (sites_each, groups), tasks in product(((1, {}), (2, {}), (3, {}), (3, GROUPS)), (1, 3)):
        domains = groups | {"federation.sites": 4 * sites_each, "tasks.count": tasks}
        yield f"domains {domains}", data["office"], by_domain(data["office"], sites_each, next(seeds), out) | domains


def honest(data: dict[str, Described], out: Path) -> None:
    print("| Honest sites | Accuracy | Named | Replies changed |")
    for name, pictures, overrides in honest_cases(data, out):
        results = pictures.run(overrides, out / "run")
        print(
            f"| {name} | {results['final_accuracy']:.1f} | {results['suspects']} | {results['defended']} |", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    sections = ("five", "twelve", "honest")
    parser.add_argument("grocery", type=Path)
    parser.add_argument("office", type=Path)
    parser.add_argument("--only", nargs="+", choices=sections, default=sections)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--features", type=Path, default=Path("runs/features"), help="where features are kept")
    parser.add_argument("--out", type=Path, default=Path("runs/masked-defence"))
    arguments = parser.parse_args()
    (out := arguments.out.resolve()).mkdir(parents=True, exist_ok=True)
    data = {name: described(getattr(arguments, name), arguments.features) for name in ("grocery", "office")}
    if "five" in arguments.only:
        bad_site(data, {"federation.sites": 5}, ("absent", "swapped", "shuffled"), arguments.seeds, out)
    if "twelve" in arguments.only:
        bad_site(data, GROUPS, KINDS, arguments.seeds, out)
    if "honest" in arguments.only:
        honest(data, out)


if __name__ == "__main__":
    main()
