"""How well `can-flower app` finds wrong labels, orders an inbox and notices drift. See docs/results.md.

python -m benchmarks.app GROCERY OFFICE_CALTECH_10 [--only review order drift] [--seeds 5]
"""

import argparse
import shutil
import tempfile
from itertools import combinations
from pathlib import Path

import numpy as np
import torch

from benchmarks.features import LOOKED_UP, Described, described, numbered
from can_flower import load_model
from can_flower.console import console
from can_flower.evaluation.metrics import mean_and_std
from client_app.web import views
from client_app.web.desk import Desk
from server_app.cli.web import open_desk
from server_app.runtimes import in_process
from server_app.training import actions

BACKBONE = str(LOOKED_UP["model.name"])
CHANGED, SHOWN = 0.05, 0.07
FIRST_OF_A_CLASS, LABELLED, LABELLED_AT_ONCE = 8, 200, 25
BATCH, BATCHES = 50, 100
ONE_SITE = {"federation.sites": 1, "data.test_share": 0, "data.separate_copies": False}


def review(pictures: Described, seed: int, scratch: Path) -> float:
    """Return the percentage of changed labels that are among the first that Review shows."""
    random, train = np.random.default_rng(seed), np.flatnonzero(pictures.parts == "train")
    changed = random.choice(train, round(CHANGED * len(train)), replace=False)
    classes, names = pictures.classes.copy(), np.unique(pictures.classes)
    classes[changed] = [random.choice(names[names != name]) for name in classes[changed]]
    pictures._replace(classes=classes).write_folders(train, scratch / "site")
    pictures.run(ONE_SITE | {"data.path": str(scratch / "site"), "federation.sites": 5}, scratch / "run")
    desk = _assessed(open_desk(scratch / "run", backbone=BACKBONE)[0])
    shown = [int(Path(case["file"]).stem) for case in views.review(desk, round(SHOWN * len(train)))["cases"]]
    return 100 * np.isin(changed, shown).mean()


def order(pictures: Described, seed: int, scratch: Path) -> list[float]:
    """Return the test accuracy at first, after labelling in the page's order, and after labelling at random."""
    random = np.random.default_rng(seed)
    train = random.permutation(np.flatnonzero(pictures.parts == "train"))
    names = np.unique(pictures.classes)
    first = np.concatenate([train[pictures.classes[train] == name][:FIRST_OF_A_CLASS] for name in names])
    others = train[~np.isin(train, first)]
    pictures.write_folders(first, scratch / "site")
    pictures._replace(classes=np.full(len(pictures.classes), "inbox")).write_folders(others, scratch)
    settings = ONE_SITE | {"data.path": str(scratch / "site"), "method.minimum_count": 1}
    pictures.run(settings, scratch / "run")
    accuracies = [_accuracy(pictures, scratch / "run")]

    desk = _assessed(open_desk(scratch / "run", inbox=scratch / "inbox", backbone=BACKBONE)[0])
    for _ in range(LABELLED // LABELLED_AT_ONCE):
        cards = [card for group in views.inbox(desk, LABELLED_AT_ONCE)["groups"] for card in group][:LABELLED_AT_ONCE]
        desk.decide("label", {card["id"]: str(pictures.classes[int(Path(card["file"]).stem)]) for card in cards})
    at_random = shutil.copytree(scratch / "run", scratch / "at-random")
    pictures.write_folders(np.concatenate([first, others[:LABELLED]]), scratch / "other-site")
    for run, folder in ((scratch / "run", "site"), (at_random, "other-site")):
        actions.extend(run, {"model.name": BACKBONE, "data.path": str(scratch / folder)}, in_process.open_grid)
        accuracies.append(_accuracy(pictures, run))
    return accuracies


def drift(pictures: Described, learnt: tuple[str, ...], scratch: Path) -> dict[str, float]:
    """Return the percentage of flagged batches from each domain, of pictures that the model has not learnt."""
    random = np.random.default_rng(2)
    is_train = np.isin(pictures.parts, learnt) & (random.random(len(pictures.parts)) < 0.6)
    pictures.write_folders(np.flatnonzero(is_train), scratch / "site")
    pictures.run(ONE_SITE | {"data.path": str(scratch / "site")}, scratch / "run")
    predictor, flagged = load_model(scratch / "run", backbone=BACKBONE), {}
    for domain in np.unique(pictures.parts).tolist():
        features = predictor.features(numbered(np.flatnonzero((pictures.parts == domain) & ~is_train)))
        batches = (features[random.choice(len(features), BATCH, replace=False)] for _ in range(BATCHES))
        flagged[domain] = 100 * sum(bool(predictor.drift_of(each)) for each in batches) / BATCHES
    return flagged


def _assessed(desk: Desk) -> Desk:
    desk.visit()
    while any(place["pending"] for place in views.state(desk)["places"].values()):
        desk.work()
    return desk


def _accuracy(pictures: Described, run: Path) -> float:
    test = np.flatnonzero(pictures.parts == "test")
    answers = [name for name, _ in load_model(run, backbone=BACKBONE).predict(numbered(test))]
    return 100 * (pictures.classes[test] == answers).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("grocery", type=Path)
    parser.add_argument("office", type=Path)
    parser.add_argument("--only", nargs="+", default=(parts := ("review", "order", "drift")), choices=parts)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--cache", type=Path, default=Path("runs/features"), help="keeps the pictures' features")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    console.quiet = True
    seeds, scratches = range(arguments.seeds), tempfile.TemporaryDirectory()

    def scratch() -> Path:
        return Path(tempfile.mkdtemp(dir=scratches.name))

    if "review" in arguments.only:
        found = [review(described(arguments.grocery, arguments.cache), seed, scratch()) for seed in seeds]
        print(f"Review finds {mean_and_std(found)}% of the changed labels, and at least {min(found):.1f}%", flush=True)
    if "order" in arguments.only:
        rows = [order(described(arguments.grocery, arguments.cache), seed, scratch()) for seed in seeds]
        for title, column in zip(
            ("At first", "In the page's order", "At random"), zip(*rows, strict=True), strict=True
        ):
            print(f"{title}: {mean_and_std(column)}, by seed {[round(float(each), 1) for each in column]}", flush=True)
    if "drift" in arguments.only:
        office = described(arguments.office, arguments.cache)
        domains = np.unique(office.parts).tolist()
        for learnt in (each for size in range(1, len(domains)) for each in combinations(domains, size)):
            print(f"Learnt {', '.join(learnt)}; flagged, in percent: {drift(office, learnt, scratch())}", flush=True)


if __name__ == "__main__":
    main()
