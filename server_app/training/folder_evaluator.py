"""Judging a stored model on any labelled images. With the evaluator, it is the only code that opens test images."""

import difflib
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from can_flower.config import DataSettings
from can_flower.console import say, track, warn
from can_flower.data import sources
from can_flower.data.class_names import Naming
from can_flower.data.dataset import Dataset
from can_flower.errors import InputError
from can_flower.evaluation import classification
from can_flower.models.predictor import BATCH_SIZE, Predictor
from can_flower.storage.edition import Edition
from server_app.settings.reading import source_of

PIXELS_AT_ONCE = 2**22
MOST_NAMED = 20


def judge_folder(predictor: Predictor, path: Path, run: Edition, own: Mapping[str, Any]) -> dict[str, Any]:
    """Return the model's figures on these images, with the classes that it lacks and the files that were skipped.

    ``own`` has the ``data`` settings that say how to read them.
    """
    if not path.exists():
        raise InputError(f"There is no {path}.")
    preprocessing = {"image_size": predictor.image_size, "bits": predictor.bits}
    inherited = run.data.model_dump(include={"spellings", "separate_copies", "split_lists"})
    data = DataSettings.parse({**inherited, **own, "source": source_of(path), "path": path, **preprocessing}, "data.")
    aliases = _aliases_in_model(predictor.classes, run.aliases)
    naming = Naming(data.spellings, predictor.classes, aliases)
    labels = {name: label for label, name in enumerate(predictor.classes)}
    with tempfile.TemporaryDirectory(prefix="can-flower-") as cache:
        images = _labelled(naming.reading(data), run, own, Path(cache))
        images = images.renamed(naming.names_of(images.names))
        for line in images.understood:
            say(line)
        for warning in (*images.warnings, *(f"skipped {note}" for note in images.notes)):
            warn(warning)
        unknown = {name: count for name, count in images.counts().items() if name not in labels}
        if sum(unknown.values()) == len(images.labels):
            advice = "" if data.domains or not path.is_dir() else " For folders of <domain>/<class>/, add --domains."
            known = ", ".join(map(repr, predictor.classes[:MOST_NAMED])) + ", …" * (len(labels) > MOST_NAMED)
            found = describe_unknown(unknown, predictor.classes)
            raise InputError(f"The model has none of the classes in {path}: {found}. It has {known}.{advice}")
        summary = classification.summary(_predictions(predictor, images, images.relabel(labels)), predictor.classes)
    return summary | {"unknown_classes": unknown, "skipped": list(images.notes)}


def describe_unknown(unknown: Mapping[str, int], classes: Sequence[str]) -> str:
    """List the first few unknown classes, each with its image count and any known class that is spelt alike."""
    folded, parts = {name.casefold(): name for name in classes}, []
    for name, count in islice(unknown.items(), MOST_NAMED):
        near = difflib.get_close_matches(name.casefold(), folded, n=1, cutoff=0.75)
        hint = f"; is it {folded[near[0]]!r}?" if near else ""
        parts.append(f"{name!r} ({count:,} image{'s' * (count > 1)}{hint})")
    return ", ".join(parts) + (f" and {len(unknown) - MOST_NAMED:,} more" if len(unknown) > MOST_NAMED else "")


def _labelled(data: DataSettings, run: Edition, own: Mapping[str, Any], cache: Path) -> Dataset:
    """Load the images as the run has read its own, unless the user says otherwise or the folder does not fit that."""
    keys = {"label", "file", "group"} - own.keys()
    if chosen := run.data.model_dump(include=keys, exclude_defaults=True):
        with suppress(InputError):
            return sources.labelled(data.model_copy(update=chosen), cache)
    return sources.labelled(data, cache)


def _aliases_in_model(classes: Sequence[str], aliases: Mapping[str, str]) -> dict[str, str]:
    """Map a run's other names for the model's classes to the model's own, which may date from before a renaming."""
    own = {aliases.get(name, name): name for name in classes} | {name: name for name in classes}
    return {old: own[now] for old, now in aliases.items() if now in own} | own


@torch.no_grad()
def _predictions(predictor: Predictor, images: Dataset, labels: np.ndarray) -> classification.Predictions:
    rows, size = np.flatnonzero(labels >= 0), min(BATCH_SIZE, PIXELS_AT_ONCE // predictor.image_size**2)
    batches = []
    for start in track(range(0, len(rows), size), f"Scoring {len(rows):,} images"):
        batch = rows[start : start + size]
        probabilities = predictor(torch.from_numpy(images.pixels[batch]))
        batches.append(classification.top_predictions(torch.from_numpy(labels[batch]), probabilities))
    return classification.joined(batches)
