"""What the model makes of each of a site's pictures, worked out a few at a time."""

import mmap
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from can_flower.data.marks import mark_of
from can_flower.data.pictures import read_picture
from can_flower.errors import InputError
from can_flower.models.predictor import Ranked
from client_app.web import ranking
from client_app.web.inference import Batcher, Served

SUGGESTIONS = 3
EMBEDDING = 384
"""Wider features are projected to this, for comparing pictures with each other."""


class Picture(NamedTuple):
    """A file of the inbox, which has no label, or of the site's labelled pictures."""

    id: str
    path: Path
    key: int
    """It stays the same when the file moves, and changes when it is written."""
    label: str | None


@dataclass(frozen=True, slots=True)
class Assessment:
    top: Ranked
    lead: float
    novelty: float
    doubt: float | None
    """By how much the ``rival`` beats its label, if the model knows that label."""
    rival: str


class Rows:
    """Rows of numbers in a nameless file, so that many pictures take little memory and leave nothing behind."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._shape = (0, 0)

    def __len__(self) -> int:
        return self._shape[0]

    def append(self, rows: Tensor) -> None:
        self._file.write(rows.float().cpu().numpy().tobytes())
        self._file.flush()
        self._shape = (len(self) + len(rows), rows.shape[1])

    def take(self, rows: Sequence[int]) -> Tensor:
        if not rows:
            return torch.empty(0, self._shape[1])
        count, width = self._shape
        with mmap.mmap(self._file.fileno(), 4 * count * width, access=mmap.ACCESS_READ) as content:
            return torch.from_numpy(np.frombuffer(content, np.float32).reshape(count, width)[list(rows)])


class Features:
    """The features of pictures under one backbone. They outlast a model that changes only its head."""

    def __init__(self) -> None:
        self.whole, self.embeddings = Rows(), Rows()
        self.rows: dict[int, int] = {}
        self.hashes: dict[int, int] = {}
        """Of each picture's pixels, as the ledger has them."""
        self.faults: dict[int, str] = {}
        """Why a file cannot be read. All three go by the picture's key."""

    def extract(self, pictures: Sequence[Picture], served: Served, batcher: Batcher) -> None:
        """Decode the pictures and store their features."""
        predictor, decoded = served.predictor, {}
        for picture in pictures:
            try:
                decoded[picture.key] = read_picture(picture.path, predictor.image_size, predictor.bits)
            except InputError as error:
                if os.path.lexists(picture.path):  # Otherwise it has just been filed.
                    self.faults[picture.key] = str(error)
        if not decoded:
            return
        features = batcher.features(predictor, list(decoded.values()), urgent=False).cpu()
        centres, first = predictor.model.head.centres, len(self.whole)
        self.whole.append(features)
        self.embeddings.append(_embedded(features if centres is None else features[:, : centres.shape[1]]))
        self.hashes |= {key: mark_of(pixels)[0] for key, pixels in decoded.items()}
        self.rows |= {key: row for row, key in enumerate(decoded, start=first)}


class Assessments:
    """One model's assessments."""

    def __init__(self, served: Served, earlier: "Assessments | None") -> None:
        self.served = served
        self.features: Features = (
            earlier.features if earlier and earlier.served.extractor is served.extractor else Features()
        )
        self._labels = {name: label for label, name in enumerate(served.predictor.classes)}
        with torch.no_grad():
            self._opinion = ranking.second_opinion(served.predictor.model)
        self._made: dict[tuple[int, str | None], Assessment] = {}

    def of(self, picture: Picture) -> Assessment | None:
        return self._made.get((picture.key, picture.label))

    def is_pending(self, picture: Picture) -> bool:
        return not (self.of(picture) or picture.key in self.features.faults)

    @torch.no_grad()
    def assess(self, pictures: Sequence[Picture]) -> None:
        """Assess those of the pictures whose features are stored."""
        if not (pictures := [each for each in pictures if each.key in self.features.rows]):
            return
        predictor, features = self.served.predictor, self._stored(pictures)
        labels = torch.tensor([self._labels.get(each.label or "", 0) for each in pictures])
        leads = ranking.lead(predictor.model.head(features)).tolist()
        doubts, rivals = (each.tolist() for each in ranking.doubt(self._opinion(features).cpu(), labels))
        for row, (top, novelty) in enumerate(predictor.judge(features, SUGGESTIONS)):
            picture = pictures[row]
            doubt = doubts[row] if picture.label in self._labels else None
            rival = predictor.classes[rivals[row]]
            self._made[picture.key, picture.label] = Assessment(top, leads[row], novelty, doubt, rival)

    def embeddings(self, pictures: Sequence[Picture]) -> Tensor:
        return self.features.embeddings.take([self.features.rows[each.key] for each in pictures])

    def drift(self, pictures: Sequence[Picture]) -> str | None:
        return self.served.predictor.drift_of(self._stored(pictures)) if pictures else None

    def _stored(self, pictures: Sequence[Picture]) -> Tensor:
        rows = [self.features.rows[each.key] for each in pictures]
        return self.features.whole.take(rows).to(self.served.predictor.scale.device)


def _embedded(features: Tensor) -> Tensor:
    if features.shape[1] > EMBEDDING:
        features = features @ torch.randn(features.shape[1], EMBEDDING, generator=torch.Generator().manual_seed(0))
    return functional.normalize(features)
