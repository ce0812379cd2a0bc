"""What `predict` prints: a model's answers for pictures, as CSV."""

import csv
import io
from collections.abc import Sequence
from pathlib import Path
from typing import TextIO

import torch

from can_flower.console import warn
from can_flower.data.files import find_pictures
from can_flower.data.pictures import read_picture
from can_flower.errors import InputError
from can_flower.evaluation.drift import sample_step
from can_flower.models.predictor import BATCH_SIZE, Predictor


def as_text(cell: str) -> str:
    """Put an apostrophe before a cell that a spreadsheet would run as a formula."""
    return f"'{cell}" if cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell


def csv_line(cells: Sequence[str]) -> str:
    """Return one row of CSV. The writer is given CR LF as its line ending, so that it quotes cells with either."""
    line = io.StringIO()
    csv.writer(line, lineterminator="\r\n").writerow(cells)
    return line.getvalue().removesuffix("\r\n") + "\n"


def write_predictions(
    predictor: Predictor, places: Sequence[Path], output: TextIO, top: int = 1, unknown: bool = False
) -> None:
    """Classify pictures and write CSV. An unreadable one is skipped if found in a folder, and an error if named."""
    threshold = predictor.threshold if unknown else None
    if top < 1:
        raise InputError(f"--top must be at least 1, not {top}.")
    for place in places:
        if not place.exists():
            raise InputError(f"There is no {place}.")
    paths = [path for place in places for path in (find_pictures(place) if place.is_dir() else [place])]
    if not paths:
        raise InputError(f"There are no images in {', '.join(map(str, places))}.")
    faults, written = [], 0
    sample, step = [], sample_step(len(paths))
    output.write(csv_line(["path", "class", "probability", *(("novelty", "unknown") if unknown else ())]))
    for start in range(0, len(paths), BATCH_SIZE):
        pictures = []
        for path in paths[start : start + BATCH_SIZE]:
            try:
                pictures.append((path, read_picture(path, predictor.image_size, predictor.bits)))
            except InputError as error:
                if path in places:
                    faults.append(str(error))
                else:
                    warn(f"skipped {error}")
        features = predictor.features([pixels for _, pixels in pictures])
        sample.append(features[-written % step :: step].clone())
        answers = predictor.judge(features, top)
        for (path, _), (ranked, novelty) in zip(pictures, answers, strict=True):
            novelty_cells = [] if threshold is None else [f"{novelty:.6f}", str(novelty > threshold).lower()]
            for name, probability in ranked:
                output.write(csv_line([as_text(str(path)), as_text(name), f"{probability:.4f}", *novelty_cells]))
        written += len(pictures)
    if drift := predictor.drift_of(torch.cat(sample)):
        warn(drift)
    if faults or not written:
        raise InputError("\n".join(faults) or "None of the images could be read.")
