"""Fitting a model's temperature and its threshold for unknown images, from the sites' sums."""

from collections.abc import Iterable
from typing import Any

import torch

from can_flower.evaluation.calibration import Calibration
from can_flower.messages import CALIBRATION, Bundle, Payload
from can_flower.messages.reports import Confidence
from can_flower.models.classifier import Classifier
from strategies.federation.loop import Federation

COLDEST = 1
"""The lowest temperature of a head whose logits have a fixed scale. Images that it gets nearly all right say nothing
about narrow gaps, and would otherwise make it sure of those too."""


def calibrate(model: Classifier, sites: Federation, state: Payload, asked: Iterable[str], **which: Any) -> None:
    """Bring the calibration in ``state`` up to date. A task whose images are gone keeps the sums that it had."""
    request = Confidence.about(model, sites.task, **{"minimum_count": sites.minimum_scored} | which)
    totals = sites.total(request, list(asked))
    if not totals:
        return
    if CALIBRATION in state.bundles:
        gone = totals["novelty"].sum(1, keepdim=True) == 0
        for name, stored in state.bundles[CALIBRATION].tensors().items():
            rows = min(len(stored), len(gone))
            totals[name][:rows] = torch.where(gone[:rows], stored[:rows], totals[name][:rows])
    is_standardised = model.descriptor and model.descriptor.descriptor == "layers"
    fitted = Calibration.fit({name: rows.sum(0) for name, rows in totals.items()}, COLDEST if is_standardised else 0)
    state.bundles[CALIBRATION], state.values[CALIBRATION] = Bundle.of(totals), fitted and fitted.model_dump()


def calibrated(model: Classifier, state: Payload) -> Classifier:
    """Give the model the calibration that ``state`` has, or none."""
    stored = state.values.get(CALIBRATION)
    model.calibration = Calibration(**stored) if stored else None
    return model
