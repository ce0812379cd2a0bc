"""Three sites whose folders change, and the model that arithmetic expects of them."""

import json
import shutil
from collections import Counter
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from can_flower import load_model
from can_flower.config import Preprocessing
from can_flower.data.marks import mark_of
from can_flower.data.tasks import registry
from can_flower.head.triangles import as_square
from can_flower.messages import GAUSSIANS
from can_flower.storage.instructions import INSTRUCTIONS, Instructions
from can_flower.storage.ledger import LEDGER, LedgerStore, State
from client_app.site import instructing
from server_app.reports.history import entries_of
from server_app.runs.directory import RunDirectory
from tests import support
from tests.support.grids import SITES, Killed
from tests.support.trust import Sites

BACKBONES = """\
from torch import nn
def quarters():
    return nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten())
def mean_colour():
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
"""
SETTINGS = """\
method: {name: closed-form, descriptor: features}
data: {source: folders, image_size: 8, holdout: 0}
federation: {sites: 3, wait: 0.05, deadline: 120}
training: {threads: 1, device: cpu, precision: float32}
report: {html: false}
"""
"""Masks, the defence and a minimum count of 5 are on, as by default."""
KINDS = ["shared", "folders", "deployed"]


@dataclass(eq=False)
class Picture:
    site: str
    name: str
    pixels: np.ndarray
    path: Path

    @property
    def features(self):
        """The mean of each quarter of the normalised picture, by channel."""
        scaled = (self.pixels / 255 - Preprocessing().mean) / Preprocessing().std
        return scaled.reshape(2, 4, 2, 4, 3).mean((1, 3)).transpose(2, 0, 1).ravel()


class Faulty(Sites):
    """``fault(site)`` runs after each message's work. It may raise ``Killed``, and if it is true the reply is lost."""

    def __init__(self, world, sites):
        super().__init__(world.root, sites, **dict.fromkeys(sites, "minimum_count: 1"))
        for config in self.nodes.values():
            config["backbone"] = world.backbone
        self.lose = lambda envelope: envelope["site"] and world.fault(envelope["site"])


class World:
    """``pictures`` has all that the run should have, under today's labels, whether or not their files still exist."""

    def __init__(self, root, kind="deployed", *overrides):
        self.root, self.kind, self.overrides = root, kind, overrides
        self.run, self.pictures, self.numbers = root / "run", [], count()
        self.fault, self.grid = lambda site: False, None
        root.mkdir(exist_ok=True)
        (root / "net.py").write_text(BACKBONES)
        (root / "settings.yaml").write_text(SETTINGS)
        self.backbone = f"{root}/net.py:quarters"

    def folder(self, site):
        places = {"shared": "data", "folders": f"data/{site}", "deployed": f"{site}/data"}
        return self.root / places[self.kind]

    def add(self, site, name, number, colour=None, group=""):
        """Put so many new pictures into a site's folder, and return them."""
        added = []
        for index in (next(self.numbers) for _ in range(number)):
            path = self.folder(site) / "train" / name / group / f"{index:04}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            added.append(Picture(site, name, support.pictures(colour or name, 1, seed=index)[0], path))
            Image.fromarray(added[-1].pixels).save(path)
        self.pictures += added
        return added

    def fill(self, number=12, names=("red", "green")):
        for site in SITES:
            for name in names:
                self.add(site, name, number)
        return self

    def of(self, site, name=None):
        """The site's pictures that are still in its folder."""
        return [
            each for each in self.pictures if each.site == site and name in (None, each.name) and each.path.exists()
        ]

    def correct(self, pictures, name):
        for each in pictures:
            target = self.folder(each.site) / "train" / name / each.path.name
            target.parent.mkdir(exist_ok=True)
            each.name, each.path = name, each.path.rename(target)

    def state(self, site):
        return self.root / site / "state"

    def records(self, site):
        if self.kind != "deployed":
            return instructing.Records.of_run(self.run, RunDirectory.open(self.run).manifest.run)
        return instructing.Records.of_state(self.state(site), self.state(site) / "audit.jsonl", 5)

    def erase(self, pictures, *, delete=True):
        instructing.erase(self.records(pictures[0].site), [each.path for each in pictures])
        for each in pictures:
            self.pictures.remove(each)
            if delete:
                each.path.unlink()

    def leave(self, site):
        instructing.leave(self.records(site))

    def come_back(self, site):
        assert Instructions(self.state(site) / INSTRUCTIONS).come_back()

    def train(self, *overrides, sites=SITES):
        place = {"shared": [f"data.path={self.root}/data"], "deployed": []}
        place["folders"] = [*place["shared"], "data.site_folders=true"]
        words = [f"model.name={self.backbone}", *place[self.kind], *self.overrides, *overrides]
        given = dict(word.split("=", 1) for word in words)
        return support.train(
            self.root / "settings.yaml", self.run, *map("=".join, given.items()), grid=self._grid(sites)
        )

    def extend(self, *overrides, sites=SITES):
        return support.extend(self.run, f"model.name={self.backbone}", *overrides, grid=self._grid(sites))

    def resume(self, sites=SITES):
        return support.resume(self.run, f"model.name={self.backbone}", grid=self._grid(sites))

    def extend_through(self, fault, sites=SITES):
        """Extend with this fault, and if it kills the server go on as an operator would."""
        self.fault = fault
        try:
            return self.extend(sites=sites)
        except Killed:
            self.fault = lambda site: False
            return self.extend(sites=sites) if RunDirectory.open(self.run).finished else self.resume(sites)
        finally:
            self.fault = lambda site: False

    def _grid(self, sites):
        self.grid = Faulty(self, sites) if self.kind == "deployed" else None
        return self.grid

    def history(self):
        return entries_of(RunDirectory.open(self.run))

    def counts(self):
        """The head's image count of each class that has any."""
        run = RunDirectory.open(self.run)
        counts = zip(registry(run.manifest.tasks), run.bundles()[GAUSSIANS].tensors()["counts"].tolist(), strict=True)
        return {name: round(each) for name, each in counts if each}

    def in_ledgers(self):
        """By each picture's hash, the class under which the ledgers have it in the model."""
        run = RunDirectory.open(self.run)
        names, learnt = registry(run.manifest.tasks), []
        for site, revision in run.checkpoint.ledgers.items():
            home = self.state(site) / run.manifest.run if self.kind == "deployed" else self.run
            entries = LedgerStore(home / LEDGER).get(revision).entries
            learnt += entries[entries["state"] == State.LEARNT][["picture", "label"]].tolist()
        assert len(dict(learnt)) == len(learnt), "A picture is learnt twice."
        return {picture: names[label] for picture, label in learnt}

    def waiting(self):
        """The pictures that the model lacks, or has under another class."""
        learnt = self.in_ledgers()
        return [each for each in self.pictures if learnt.get(mark_of(each.pixels)[0]) != each.name]

    def assert_has(self, pictures=None, names=None):
        """The head's Gaussians are those of these pictures, or of all, under these classes or today's."""
        pictures = self.pictures if pictures is None else pictures
        names = np.array(names or [each.name for each in pictures])
        assert self.counts() == Counter(names.tolist())
        run = RunDirectory.open(self.run)
        gaussians, features = run.bundles()[GAUSSIANS].tensors(), np.stack([each.features for each in pictures])
        for label, name in enumerate(registry(run.manifest.tasks)):
            if (own := names == name).any():
                np.testing.assert_allclose(gaussians["means"][label], features[own].mean(0), atol=1e-5)
                features[own] -= features[own].mean(0)
        np.testing.assert_allclose(as_square(gaussians["scatter"]), features.T @ features, atol=1e-3)

    def assert_promise(self):
        """The model has all pictures under today's labels, but for as many as results.json says that wait."""
        learnt = self.in_ledgers()
        inside = [each for each in self.pictures if mark_of(each.pixels)[0] in learnt]
        self.assert_has(inside, [learnt[mark_of(each.pixels)[0]] for each in inside])
        assert len(self.waiting()) == support.results(self.run)["left_out"]["left_out"]

    def assert_predicts_as_a_new_run(self):
        new = World(self.root / "new", "shared", "method.minimum_count=1")
        for index, each in enumerate(self.pictures):
            (folder := new.folder("") / "train" / each.name).mkdir(parents=True, exist_ok=True)
            Image.fromarray(each.pixels).save(folder / f"{index}.png")
        new.backbone = self.backbone
        new.train()
        probes = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (40, 8, 8, 3), dtype=np.uint8))
        probes = torch.cat([probes, *(torch.from_numpy(support.pictures(name, 5, 10**6)) for name in support.COLOURS)])
        models = [load_model(each.run, backbone=self.backbone) for each in (self, new)]
        ours, theirs = ([name for name, _ in model.predict(probes.numpy())] for model in models)
        assert ours == theirs
        shutil.rmtree(new.root)

    def audit(self, site):
        return [json.loads(line) for line in (self.state(site) / "audit.jsonl").read_text().splitlines()]


def change_at_random(world, random, sites=SITES):
    """Make one change to a site's folder, as an operator might."""
    site, names = random.choice(sites), ["red", "green", "blue", "pink"]
    name, kind = (
        random.choice(names[:3]),
        random.choice(["add", "add", "correct", "correct", "erase", "delete", "copy"]),
    )
    own = world.of(site, name)
    some = random.sample(own, min(len(own), random.choice([1, 2, 6])))
    if kind == "add" or len(own) < 3:
        world.add(site, random.choice(names), random.choice([1, 3, 8, 14]))
    elif kind == "correct":
        copied = {path.stem.removesuffix(" copy") for path in world.folder(site).rglob("* copy.png")}
        world.correct([each for each in some if each.path.stem not in copied], random.choice(names))
    elif kind == "erase":
        world.erase(some, delete=random.random() < 0.5)
    elif kind == "delete":  # Only what is in the model stays there without its file.
        for each in set(some[:2]).difference(world.waiting()):
            each.path.unlink()
    else:
        shutil.copy(some[0].path, some[0].path.with_stem(f"{some[0].path.stem} copy"))
