"""Reading an image file as the 8-bit picture that a viewer shows."""

import re
import struct
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pillow_heif
import torch
from PIL import ExifTags, Image, PngImagePlugin, TiffImagePlugin
from torch import Tensor
from torch.nn import functional

from can_flower.data import dicom
from can_flower.errors import InputError

MAXIMUM_PIXELS = 64_000_000
FORMATS = {
    "JPEG": ".jpg .jpeg .jpe .jfif .jif .mpo",
    "PNG": ".png .apng",
    "TIFF": ".tif .tiff",
    "BMP": ".bmp",
    "WEBP": ".webp",
    "GIF": ".gif",
    "PPM": ".ppm .pgm .pbm .pnm .pfm",
    "JPEG2000": ".jp2 .j2k .j2c .jpc .jpf .jpx",
    "AVIF": ".avif",
    "HEIF": ".heic .heif .hif",
    "DIB": ".dib",
    "DDS": ".dds",
    "PCX": ".pcx",
    "PSD": ".psd",
    "QOI": ".qoi",
    "SGI": ".sgi .rgb .rgba .bw",
    "SUN": ".ras",
    "TGA": ".tga",
}
"""Pillow knows more, but would start Ghostscript for one of them."""
UNSUPPORTED = (
    ".avifs .jxl .jxr .exr .hdr .pam .nii .svs .fit .fits .svg .eps .wmf .emf .ico .icns "
    ".cur .xbm .xpm .dcx .blp .msp .pcd .pxr .im .gbr .xcf .dng .cr2 .cr3 .nef .arw .orf .raf .rw2 .pef .raw"
)
"""Pictures that we do not read. Each is reported with the remedy."""
PILLOW_SUFFIXES = {suffix for suffixes in FORMATS.values() for suffix in suffixes.split()}
SUFFIXES = {*PILLOW_SUFFIXES, *UNSUPPORTED.split(), *dicom.SUFFIXES}
TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
OTHER_BYTE = {"16B": "16L", "16L": "16B", "16N": "16B" if sys.byteorder == "little" else "16L"}

DARK_BITS = 14
"""A 16-bit picture whose values all lie below 2 to this power is nearly black."""

pillow_heif.register_heif_opener()
# Pillow stops at 1 MB, which a printer's colour profile or an editor's history exceeds.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY
# Pillow knows 16-bit grey in which zero is white in only one of the two byte orders.
TiffImagePlugin.OPEN_INFO.setdefault((TiffImagePlugin.MM, 0, (1,), 1, (16,), ()), ("I;16B", "I;16B"))


class UnreadableError(InputError):
    """A file is damaged or is no picture."""


class TooBrightError(InputError):
    """A file has values beyond ``data.bits``."""


class BeyondBitsError(ValueError):
    """``data.bits`` is too low for these values."""


class Within(int):
    """A size that a picture is shrunk to fit, and keeps its proportions."""


def is_scan(path: Path) -> bool:
    """Return whether a picture is read by pydicom, and not by Pillow."""
    return path.suffix.lower() not in PILLOW_SUFFIXES and dicom.is_dicom(path)


def read_picture(path: Path, size: int, bits: int | None = None) -> np.ndarray:
    """Read an image file as 8-bit RGB at size × size."""
    return decode(path, size, bits)[0]


def decode(
    path: Path, size: int, bits: int | None = None, *, clip: bool = False, rough: bool = False
) -> tuple[np.ndarray, int | None]:
    """Return a file's pixels as ``read_picture`` does, and for a 16-bit picture its brightest value.

    With ``clip``, values beyond ``bits`` become white. ``rough`` lets a decoder skip detail, which is faster.
    """
    ceiling = 2**bits - 1 if bits and clip else None
    try:
        with _opened(path) as image:
            if rough:
                image.draft(None, (8 * size, 8 * size))
            if not _has_deep_colour(image):
                pixels = to_pixels(image, size, bits, ceiling)
                return pixels, int(np.asarray(image).max()) if image.mode.startswith("I") else None
            high = np.array(image)
            peak = 256 * int(high[..., :3].max()) + 255
            if bits:
                levels = 256 * high[..., :3].astype(np.uint16) + _low_bytes(path)[..., :3]
                levels = levels.clip(None, ceiling) if ceiling else levels
                high[..., :3] = to_bytes(levels, white_of(levels, bits, 2**16 - 1))
                image.frombytes(high.tobytes())
            return to_pixels(image, size), peak
    except MemoryError:
        raise
    except Image.DecompressionBombError:
        raise InputError(f"{path} has more than {MAXIMUM_PIXELS:,} pixels, the limit. Shrink or remove it.") from None
    except BeyondBitsError as error:
        raise TooBrightError(f"{path}: {error}.") from None
    except Image.UnidentifiedImageError:
        raise UnreadableError(f"{path}: empty, or in a format that is not read. Save it as PNG or JPEG") from None
    except Exception as error:  # Decoders meet a damaged file with errors of every type.
        raise UnreadableError(f"{path}: {' '.join(str(error).split())}") from None


def to_pixels(image: Image.Image, size: int, bits: int | None = None, ceiling: int | None = None) -> np.ndarray:
    """Convert a picture to upright 8-bit RGB at size × size. What is transparent becomes white."""
    zero_is_white = getattr(image, "tag_v2", {}).get(TiffImagePlugin.PHOTOMETRIC_INTERPRETATION) == 0
    image = _upright(image)
    if image.mode.startswith("I") or image.mode == "F":  # Pillow would clip these, and inverts only 8 bits.
        levels = np.asarray(image).clip(None, ceiling) if ceiling else np.asarray(image)
        white = white_of(levels, bits, 2**16 - 1)
        if image.mode == "F" and white > 1 and levels.max() < 2:
            raise ValueError(f"its values reach {levels.max():g}, so white may be 1 or {white}. Rescale them")
        grey = to_bytes(levels, white)
        image = Image.fromarray(255 - grey if zero_is_white else grey)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    if isinstance(size, Within):
        image.thumbnail((size, size))
        return np.array(image)
    return resize(torch.from_numpy(np.array(image))[None], size)[0].numpy()


def resize(pixels: Tensor, size: int) -> Tensor:
    """Stretch or shrink channels-last images to a square, bilinear with antialiasing. Nothing is cropped."""
    if pixels.shape[1:3] == (size, size):
        return pixels
    resized = functional.interpolate(pixels.permute(0, 3, 1, 2), (size, size), mode="bilinear", antialias=True)
    return resized.permute(0, 2, 3, 1).contiguous()


def white_of(levels: np.ndarray, bits: int | None, usual: int) -> int:
    """Return the level that stands for white: 1 for fractions, or the top of ``bits``, or ``usual`` for integers."""
    low, high = levels.min(), levels.max()
    if levels.dtype.kind in "fb" and low >= 0 and high < 255.5 / 255:
        return 1
    white = 2**bits - 1 if bits else usual if levels.dtype.kind != "f" else 255
    if low >= 0 and high < white + 0.5:
        return white
    values = f"its values run from {low:g} to {high:g}"
    if not (low >= 0 and high <= 2**16 - 1):
        raise ValueError(f"{values}, not within 0..65535. Rescale them")
    needed = f"Set data.bits={bits_for(high)} or more"
    if bits:
        raise BeyondBitsError(f"{values}, beyond data.bits={bits}. {needed}")
    raise ValueError(f"{values}, not within 0..255 or 0..1. {needed}")


def to_bytes(levels: np.ndarray, white: int) -> np.ndarray:
    """Scale levels to 8 bits, so that ``white`` becomes 255."""
    return (levels * (255 / white)).round().astype(np.uint8)


def bits_for(peak: float) -> int:
    """Return the smallest even bit depth, from 8, that holds this value."""
    return max(8, (round(peak).bit_length() + 1) // 2 * 2)


def unused_bits(peaks: Sequence[int | None]) -> list[str]:
    """Warn if nine in ten 16-bit pictures are dark. ``peaks`` has each one's brightest value, or else ``None``."""
    deep = [peak for peak in peaks if peak is not None]
    dark = [peak for peak in deep if peak < 2**DARK_BITS]
    if not dark or len(dark) < 0.9 * len(deep):
        return []
    bits = bits_for(max(dark))
    found = f"{len(dark):,} of {len(deep):,} 16-bit pictures use only {bits} bits, so they are read as nearly black"
    return [f"{found}. Start the run with data.bits={bits}, or with data.bits=16 if they are meant to be dark."]


@contextmanager
def _opened(path: Path) -> Iterator[Image.Image]:
    """Open a picture that is within the limit. Given a path, Pillow would map the file, and scramble a turned TIFF."""
    if is_scan(path):
        yield Image.fromarray(dicom.shown(path, _require_small))
        return
    with path.open("rb") as file, Image.open(file, formats=list(FORMATS)) as image:
        _require_small(image.width * image.height)
        yield image


def _require_small(pixels: int) -> None:
    if pixels > MAXIMUM_PIXELS:
        raise Image.DecompressionBombError


def _upright(image: Image.Image) -> Image.Image:
    """Turn a picture as its EXIF says. Pillow's ``exif_transpose`` rewrites the other tags, and fails on odd ones."""
    image.load()
    turn = None
    with suppress(SyntaxError, struct.error):  # A viewer shows a picture whose EXIF is damaged.
        turn = TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    return image if turn is None else image.transpose(turn)


def _has_deep_colour(image: Image.Image) -> bool:
    """Return whether the file has 16 bits for each colour, of which Pillow keeps only the high eight."""
    return image.mode in ("RGB", "RGBA") and bool(re.search(r"'RGB[AX]?;16[BLN]'", str(getattr(image, "tile", [])[:1])))


def _low_bytes(path: Path) -> np.ndarray:
    """Read the low eight bits of 16-bit colours, by telling Pillow that the bytes are in the other order."""
    with path.open("rb") as file, Image.open(file, formats=list(FORMATS)) as image:
        for index, tile in enumerate(image.tile):
            mode, *rest = tile.args if isinstance(tile.args, tuple) else [tile.args]
            swapped = str(mode)[:-3] + OTHER_BYTE[str(mode)[-3:]]
            image.tile[index] = tile._replace(args=(swapped, *rest))
        return np.asarray(image)
