"""How a site's training images are divided between learning, scoring and calibration."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class DataSplit:
    """Three fractions of a site's training images. A stage uses at most one of them."""

    scoring: float = 0
    """Kept out of training, to score the model on and to calibrate it (``data.holdout``)."""
    calibration: float = 0
    """Kept out of training, only to calibrate the model (``data.calibration``)."""
    head_calibration: float = 0
    """Calibrates the Gaussian head that the other images give, and then enters it (``data.calibration``)."""

    @property
    def held_out(self) -> float:
        """The fraction that the model never learns from."""
        return self.scoring or self.calibration
