"""The server's part in calibrating a model."""

from collections.abc import Iterable
from typing import Any

import torch

from can_flower.evaluation.calibration import Calibration
from can_flower.messages import CALIBRATION, Bundle, Payload
from can_flower.messages.scores import Confidence
from can_flower.models.classifier import Classifier
from strategies.federation.sites import Sites


def calibrate(model: Classifier, sites: Sites, state: Payload, asked: Iterable[str], **which: Any) -> None:
    """Bring the calibration in ``state`` up to date. A task whose images are gone keeps the sums that it had."""
    totals = sites.total(Confidence.about(model, sites.task, **which), dict.fromkeys(asked, Payload()))
    if not totals:
        return
    if CALIBRATION in state.bundles:
        gone = totals["novelty"].sum(1, keepdim=True) == 0
        for name, stored in state.bundles[CALIBRATION].tensors().items():
            rows = min(len(stored), len(gone))
            totals[name][:rows] = torch.where(gone[:rows], stored[:rows], totals[name][:rows])
    fitted = Calibration.fit({name: rows.sum(0) for name, rows in totals.items()})
    state.bundles[CALIBRATION], state.values[CALIBRATION] = Bundle.of(totals), fitted and fitted.model_dump()


def calibrated(model: Classifier, state: Payload) -> Classifier:
    stored = state.values.get(CALIBRATION)
    model.calibration = Calibration(**stored) if stored else None
    return model
