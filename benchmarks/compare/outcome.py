"""What a scenario has left on disk, and where that differs between two commits."""

import json
import shutil
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file

UNSTEADY = ("time", "seconds", "bytes", "bytes_by_phase")
"""The keys of results.json and rounds.jsonl that say nothing of what was computed."""


@dataclass(frozen=True)
class StoredRun:
    """A run directory, read as plain files."""

    path: Path

    @property
    def results(self) -> dict[str, Any]:
        return _steady(self._read(self.path / "results.json"))

    @property
    def rounds(self) -> list[dict[str, Any]]:
        log = self.path / "rounds.jsonl"
        return [_steady(json.loads(line)) for line in log.read_text().splitlines()] if log.exists() else []

    @property
    def checkpoint(self) -> dict[str, Any]:
        return self._read(self.path / "checkpoint.json")

    @property
    def accounts(self) -> dict[str, list[dict[str, Any]]]:
        """Each site's noisy answers, with their cost and their images. A file's name differs from run to run."""
        accounts: dict[str, list[dict[str, Any]]] = {}
        for path in self.path.glob("sites/*/privacy/*.json"):
            release = self._read(path) | {"images": path.with_suffix(".hashes").read_bytes().hex()}
            accounts.setdefault(path.parents[1].name, []).append(release)
        return {site: sorted(each, key=json.dumps) for site, each in accounts.items()}

    def tensors(self) -> dict[str, np.ndarray]:
        """Every tensor of the published models, the checkpoint and the sites' state."""
        checkpoint, files = self.checkpoint, self._models()
        for name, digest in {"model": checkpoint["model"], **checkpoint["bundles"]}.items():
            files[f"checkpoint's {name}"] = self.path / "objects" / f"{digest}.safetensors"
        for site, digest in checkpoint["site_states"].items():
            files[f"{site}'s state"] = self.path / "sites" / site / "states" / f"{digest}.safetensors"
        return {f"{place} {name}": each for place, path in files.items() for name, each in self._whole(path)}

    def _whole(self, path: Path) -> list[tuple[str, np.ndarray]]:
        """A file's tensors in order of name, with those of a frozen backbone that it refers to."""
        tensors = load_file(path)
        for reference in [name for name in tensors if name.startswith("frozen/")]:
            _, digest, prefix = reference.split("/")
            backbone = load_file(self.path / "objects" / f"{digest}.safetensors")
            tensors |= {prefix + name: each for name, each in backbone.items()}
            del tensors[reference]
        return sorted(tensors.items())

    def records(self) -> dict[str, Any]:
        """All that is compared besides tensors, by name."""
        records = {f"results.json {key}": value for key, value in self.results.items()}
        records |= {f"checkpoint.json {key}": value for key, value in self.checkpoint["values"].items()}
        records |= {f"metadata of {place}": _metadata(path) for place, path in self._models().items()}
        return records | {"rounds.jsonl": self.rounds, "privacy accounts": self.accounts}

    def _models(self) -> dict[str, Path]:
        paths = [*sorted(self.path.glob("tasks/*/model.safetensors")), self.path / "model.safetensors"]
        return {str(path.relative_to(self.path)): path for path in paths}

    def _read(self, path: Path) -> Any:
        return json.loads(self._anonymous(path.read_text()))

    def _anonymous(self, text: str) -> str:
        """Replace the random names of the run and its stages by steady ones."""
        manifest = json.loads((self.path / "manifest.json").read_bytes())
        for number, stage in enumerate(manifest["stages"], start=1):
            text = text.replace(stage["name"], f"stage {number}")
        return text.replace(manifest["run"], "the run")


@dataclass(frozen=True)
class Outcome:
    """A scenario's folder: the run as it was after each step, and the events that its processes noted."""

    folder: Path

    @property
    def steps(self) -> list[StoredRun]:
        return [StoredRun(path) for path in sorted(self.folder.glob("after-step-*"))]

    @property
    def last(self) -> StoredRun:
        return self.steps[-1]

    @property
    def events(self) -> Counter[str]:
        path = self.folder / "events.txt"
        return Counter(path.read_text().splitlines() if path.exists() else [])

    @property
    def noise_bytes(self) -> int:
        return sum(int(event.split()[1]) for event in self.events.elements() if event.startswith("noise "))

    def keep_step(self, index: int) -> None:
        shutil.copytree(self.folder / "run", self.folder / f"after-step-{index + 1:02}")


def differences(old: Outcome, new: Outcome) -> Iterator[str]:
    """Name what differs. A key that only the new commit writes is no difference, but a tensor is."""
    for number, (before, after) in enumerate(zip(old.steps, new.steps, strict=True), start=1):
        step = f"step {number}: " if len(old.steps) > 1 else ""
        records = after.records()
        yield from (step + name for name, value in before.records().items() if records.get(name, ...) != value)
        yield from (step + each for each in _tensor_differences(before.tensors(), after.tensors()))
    if old.noise_bytes != new.noise_bytes:  # Fixed noise that is drawn twice would show nowhere else.
        yield f"{new.noise_bytes} bytes of noise were drawn, not {old.noise_bytes}"


def _tensor_differences(old: dict[str, np.ndarray], new: dict[str, np.ndarray]) -> Iterator[str]:
    for name in old | new:
        if name not in old or name not in new:
            yield f"{name} is {'gone' if name in old else 'new'}"
        elif (old[name].dtype, old[name].shape) != (new[name].dtype, new[name].shape):
            yield f"{name} in shape or type"
        elif old[name].tobytes() != new[name].tobytes():
            yield f"{name} by {np.abs(old[name].astype(float) - new[name]).max():.2g}"


def _steady(figures: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in figures.items() if key not in UNSTEADY}


def _metadata(path: Path) -> dict[str, Any]:
    """A model's description. Its checksum depends on where the backbone is stored."""
    with safe_open(path, "numpy") as model:
        description = json.loads(model.metadata()["can_flower"])
    return {key: value for key, value in description.items() if key != "checksum"}
