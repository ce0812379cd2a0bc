"""How a site's training images are divided between learning, scoring and calibration."""

from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

KeptBack = Annotated[float, Field(ge=0, le=0.5)]
"""A fraction of a site's images."""


@dataclass(frozen=True, kw_only=True)
class DataSplit:
    """Three fractions of a site's training images. A stage uses at most one of them."""

    scoring: KeptBack = 0
    """Kept out of training, to score the model on and to calibrate it (``data.holdout``)."""
    calibration: KeptBack = 0
    """Kept out of training, only to calibrate the model (``data.calibration``)."""
    head_calibration: KeptBack = 0
    """Calibrates the Gaussian head that the other images give, and then enters it (``data.calibration``)."""

    @property
    def held_out(self) -> float:
        """The fraction that the model never learns from."""
        return self.scoring or self.calibration
