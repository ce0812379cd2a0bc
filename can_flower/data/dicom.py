"""DICOM files, through pydicom. Of a header, only what shapes the picture and the patient's id are read."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from pydicom import Dataset

SUFFIXES = (".dcm", ".dicom")


def is_dicom(path: Path) -> bool:
    """Return whether a file is DICOM, by its suffix or else by the mark after its preamble."""
    if path.suffix.lower() in SUFFIXES:
        return True
    try:
        with path.open("rb") as file:
            return file.read(132)[128:] == b"DICM"
    except OSError:
        return False


def patient(path: Path) -> str:
    """Return a file's ``PatientID``, or an empty string."""
    import pydicom

    try:
        with warnings.catch_warnings(action="ignore"):
            header = pydicom.dcmread(path, stop_before_pixels=True, force=True, specific_tags=["PatientID"])
            return str(header.get("PatientID") or "").strip()
    except Exception:  # Decoding names a damaged file.
        return ""


def shown(path: Path, check_size: Callable[[int], None]) -> np.ndarray:
    """Return the first frame in 8 bits as a viewer shows it. ``check_size`` is first given its number of pixels."""
    import pydicom

    with warnings.catch_warnings(action="ignore"):  # Scanners bend the standard in many harmless ways.
        scan = pydicom.dcmread(path, force=True)
        if "Rows" not in scan:
            raise ValueError("it holds no DICOM picture")
        check_size(scan.Rows * scan.Columns)
        levels = pydicom.pixel_array(scan, index=0)
        if scan.PhotometricInterpretation == "PALETTE COLOR":
            colours = pydicom.pixels.apply_color_lut(levels, scan)
            fractions = colours / np.iinfo(colours.dtype).max
        elif levels.ndim == 3:
            fractions = levels / (2**scan.BitsStored - 1)
        else:
            fractions = _grey(levels, scan)
        return (255 * fractions.clip(0, 1)).round().astype(np.uint8)


def _grey(stored: np.ndarray, scan: "Dataset") -> np.ndarray:
    """Return the brightness of each pixel from 0 to 1, after the rescaling and the window.

    Without a window, a picture of over 8 bits spans its own darkest and brightest values.
    """
    from pydicom.pixels import apply_modality_lut, apply_voi, apply_windowing

    levels = apply_modality_lut(stored, scan)
    if scan.get("WindowWidth") and scan.get("WindowCenter") is not None:
        levels = apply_windowing(levels, scan)
        black, white = apply_windowing(np.array([-np.inf, np.inf]), scan)
    elif scan.get("VOILUTSequence"):
        levels = apply_voi(levels.astype(np.int64), scan)
        black, white = 0, 2 ** scan.VOILUTSequence[0].LUTDescriptor[2] - 1
    elif stored.dtype == np.uint8:
        levels, black, white = stored, 0, 2**scan.BitsStored - 1
    else:
        black, white = float(levels.min()), float(levels.max())
    fractions = (levels.astype(np.float64) - black) / (white - black or 1)
    return 1 - fractions if scan.PhotometricInterpretation == "MONOCHROME1" else fractions
