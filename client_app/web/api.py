"""The HTTP API that other programs call. docs/guide/app.md describes it."""

import shutil
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from fastapi import APIRouter, Depends, Query, UploadFile
from fastapi.security import HTTPBearer
from pydantic import BaseModel, Field

from can_flower.console import printable
from can_flower.data.folders import DECODERS
from can_flower.data.pictures import SUFFIXES, read_picture
from can_flower.errors import InputError
from can_flower.models.predictor import Predictor, Ranked
from client_app.web.inference import Batcher, ModelFolder

TOKEN = Depends(HTTPBearer(auto_error=False))
"""It only tells the description of the token, which the guard has checked."""


class Likely(BaseModel):
    name: str = Field(alias="class")
    probability: float


class Prediction(BaseModel):
    """The answer for one file. One that cannot be read has only ``file`` and ``error``."""

    file: str
    name: str | None = Field(None, alias="class")
    probability: float | None = None
    unknown: bool | None = Field(None, description="Whether it is like no class, or null if the model cannot tell.")
    top: list[Likely] | None = Field(None, description="The likeliest classes, if `top` was given.")
    error: str | None = None


class Predictions(BaseModel):
    predictions: list[Prediction]
    revision: str = Field(description="That of the model which has answered.")
    drift: str | None = Field(description="A warning, if 20 or more pictures are together unlike the known ones.")


class Model(BaseModel):
    classes: list[str]
    date: str = Field(description="When it was made, in ISO 8601.")
    revision: str = Field(description="The SHA-256 of its file.")


def routes(models: ModelFolder, batcher: Batcher) -> APIRouter:
    """Return the API's routes."""
    router, decoders = APIRouter(), ThreadPoolExecutor(DECODERS)

    @router.post("/predict", response_model=Predictions, response_model_exclude_unset=True, dependencies=[TOKEN])
    def predict(files: list[UploadFile], top: Annotated[int | None, Query(ge=1)] = None) -> dict[str, Any]:
        """Classify one or more pictures. The answers are in the order of the files."""
        served = models.current()
        predictor, answers, features = served.predictor, [], []
        for start in range(0, len(files), predictor.batch_size):
            decoded = list(decoders.map(partial(_decoded, predictor), files[start : start + predictor.batch_size]))
            features.append(batcher.features(predictor, [each for each in decoded if not isinstance(each, str)]))
            judged = iter(predictor.judge(features[-1], top or 1))
            for each in decoded:
                answers.append({"error": each} if isinstance(each, str) else _answer(predictor, *next(judged), top))
        return {
            "predictions": [{"file": _name(file)} | each for file, each in zip(files, answers, strict=True)],
            "revision": served.revision,
            "drift": predictor.drift_of(torch.cat(features)),
        }

    @router.get("/model", dependencies=[TOKEN])
    async def model() -> Model:
        """Describe the model that answers now."""
        served = models.current()
        return Model(classes=served.predictor.classes, date=served.edition.time, revision=served.revision)

    @router.get("/health")
    async def health() -> dict[str, str]:
        """Say whether the server is up, and has a model. This needs no token."""
        return {"status": "ok" if models.served else "waiting for a model"}

    return router


def _name(file: UploadFile) -> str:
    return printable(file.filename or "")


def _decoded(predictor: Predictor, file: UploadFile) -> np.ndarray | str:
    """Read an upload as ``predict`` reads a file, or say why that fails. Of its name, only a known suffix is used."""
    suffix = Path(_name(file)).suffix.lower()
    with tempfile.NamedTemporaryFile(prefix="can-flower-", suffix=suffix if suffix in SUFFIXES else "") as copy:
        shutil.copyfileobj(file.file, copy)
        copy.flush()
        try:
            return read_picture(Path(copy.name), predictor.image_size, predictor.bits)
        except InputError as error:
            return str(error).replace(copy.name, _name(file))


def _answer(predictor: Predictor, ranked: Ranked, novelty: float, top: int | None) -> dict[str, Any]:
    likely = [{"class": name, "probability": probability} for name, probability in ranked]
    calibration = predictor.model.calibration
    return likely[0] | {"unknown": calibration and novelty > calibration.threshold} | ({"top": likely} if top else {})
