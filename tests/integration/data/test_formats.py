"""Scans, phones' pictures, and files that Pillow alone gets wrong."""

import os
import struct
import subprocess
import warnings
from pathlib import Path

import numpy as np
import pydicom
import pytest
from PIL import Image, PngImagePlugin

from can_flower.data import files
from can_flower.data.pictures import UnreadableError, read_picture
from can_flower.errors import InputError
from client_app.site.check import check_folder
from tests.support.scans import write_scan

RAMP = np.arange(0, 256, 4).reshape(8, 8)


def grey(path):
    return read_picture(path, 8)[..., 0].astype(int)


@pytest.mark.parametrize("name", ["1.dcm", "IM0001", "1.2.840.10008.7", "slice.IMA"])
def test_dicom_is_found_whatever_its_name(tmp_path, name):
    write_scan(tmp_path / name, RAMP.astype(np.uint8))

    assert [grey(path).tolist() for path in files.find_pictures(tmp_path)] == [RAMP.tolist()]


@pytest.mark.parametrize(("kind", "expected"), [("MONOCHROME2", [0, 51, 204, 255]), ("MONOCHROME1", [255, 204, 51, 0])])
def test_dicom_is_rescaled_and_windowed(tmp_path, kind, expected):
    # 2 x - 1000 gives -1000, 20, 80 and 3000, and the window runs from 0 to 100.
    stored = np.tile(np.array([0, 510, 540, 2000], np.int16), (8, 2))
    tags = {"RescaleSlope": 2, "RescaleIntercept": -1000, "WindowCenter": [50.5, 900], "WindowWidth": [101, 10]}
    write_scan(tmp_path / "ct", stored, kind, **tags)

    assert grey(tmp_path / "ct")[0, :4].tolist() == expected


def test_dicom_without_a_window_follows_its_table_or_spans_its_own_values(tmp_path):
    stored, table = np.tile(np.array([1000, 1001, 1004, 1005], np.uint16), (8, 2)), pydicom.Dataset()
    table.add_new("LUTDescriptor", "US", [2, 1001, 12])
    table.add_new("LUTData", "US", [819, 4095])  # A fifth of white, and white.
    write_scan(tmp_path / "plain", stored)
    write_scan(tmp_path / "table", stored, VOILUTSequence=[table])

    assert grey(tmp_path / "plain")[0, :4].tolist() == [0, 51, 204, 255]
    assert grey(tmp_path / "table")[0, :4].tolist() == [51, 51, 255, 255]


def test_a_scan_past_the_limit_is_refused_from_its_header(tmp_path):
    write_scan(tmp_path / "huge", RAMP.astype(np.uint8), Rows=9000, Columns=9000)

    with pytest.raises(InputError, match="more than 64,000,000 pixels"):
        read_picture(tmp_path / "huge", 8)


def as_pydicom_shows(path):
    """The first frame, by the recipe in pydicom's guide, or ``None`` if pydicom cannot show it."""
    try:
        with warnings.catch_warnings(action="ignore"):
            scan = pydicom.dcmread(path, force=True)
            levels = pydicom.pixel_array(scan, index=0)
    except Exception:
        return None
    if scan.PhotometricInterpretation == "PALETTE COLOR":
        return pydicom.pixels.apply_color_lut(levels, scan)
    if levels.ndim == 3:
        return levels
    levels = pydicom.pixels.apply_voi_lut(pydicom.pixels.apply_modality_lut(levels, scan), scan).astype(float)
    return np.dstack([-levels if scan.PhotometricInterpretation == "MONOCHROME1" else levels] * 3)


def test_the_files_that_pydicom_ships_are_read_as_it_shows_them_or_named():
    shipped, shown = files.scan(Path(pydicom.__file__).parent / "data/test_files"), 0
    assert all(as_pydicom_shows(path) is None for folder in shipped.walk() for path in folder.others)
    for path in shipped.all_pictures:
        if (expected := as_pydicom_shows(path)) is None:
            with pytest.raises(UnreadableError, match=path.name):
                read_picture(path, 8)
            continue
        side = expected.shape[0]
        planes = [Image.fromarray(expected[..., at].astype(np.float32)) for at in range(3)]
        expected = np.dstack([plane.resize((side, side), Image.Resampling.BILINEAR) for plane in planes]).ravel()
        read = read_picture(path, side).ravel()
        assert np.ptp(expected) == np.ptp(read) == 0 or np.corrcoef(expected, read)[0, 1] > 0.99, path
        shown += 1
    assert shown > 50


@pytest.mark.parametrize(("name", "orientation", "white"), [("a.HEIC", 1, np.s_[:12]), ("b.heif", 6, np.s_[:, 20:])])
def test_heic_is_read_upright(tmp_path, name, orientation, white):
    image, exif = Image.new("RGB", (32, 32)), Image.Exif()
    image.paste("white", (0, 0, 32, 16))
    exif[0x0112] = orientation
    image.save(tmp_path / name, exif=exif.tobytes())

    pixels = read_picture(tmp_path / name, 32)

    assert pixels[white].min() > 240 and 120 < pixels.mean() < 135


@pytest.mark.parametrize(("orientation", "turns"), [(6, -1), (8, 1)])
@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)])
def test_an_uncompressed_oblong_tiff_is_upright(tmp_path, orientation, turns, scale):
    stored = RAMP.reshape(4, 16).astype(np.uint8)
    Image.fromarray(stored * scale).save(tmp_path / "a.tif", tiffinfo={0x0112: orientation})
    Image.fromarray(np.rot90(stored, turns)).save(tmp_path / "a.png")

    assert (grey(tmp_path / "a.tif") == grey(tmp_path / "a.png")).all()


@pytest.mark.parametrize(("order", "kind", "scale"), [("<", "u1", 1), ("<", "u2", 257), (">", "u2", 257)])
def test_a_tiff_in_which_zero_is_white_is_the_same_at_any_depth(tmp_path, order, kind, scale):
    content = (RAMP * scale).astype(order + kind).tobytes()
    tags = {256: 8, 257: 8, 258: 8 * int(kind[1]), 259: 1, 262: 0, 273: 8, 277: 1, 278: 8, 279: len(content)}
    entries = b"".join(struct.pack(f"{order}HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(content))
    (tmp_path / "a.tif").write_bytes(head + content + struct.pack(f"{order}H", len(tags)) + entries + bytes(4))

    assert (grey(tmp_path / "a.tif") == 255 - RAMP).all()


def test_a_png_with_a_large_profile_or_history_is_read(tmp_path):
    image, history = Image.fromarray(RAMP.astype(np.uint8)), PngImagePlugin.PngInfo()
    history.add_itxt("XML:com.adobe.xmp", "x" * 5_000_000, zip=True)
    image.save(tmp_path / "profile.png", icc_profile=bytes(2_000_000))
    image.save(tmp_path / "history.png", pnginfo=history)

    assert (grey(tmp_path / "profile.png") == RAMP).all() and (grey(tmp_path / "history.png") == RAMP).all()


def test_a_file_that_is_no_picture_is_named_and_a_pipe_is_never_opened(tmp_path, capsys):
    (tmp_path / "film.mp4").touch()
    os.mkfifo(tmp_path / "pipe.jpg")

    assert files.find_pictures(tmp_path) == []
    assert f"{tmp_path}/film.mp4, {tmp_path}/pipe.jpg" in capsys.readouterr().err


def test_folders_past_the_limit_of_depth_are_refused(tmp_path):
    deepest = tmp_path.joinpath(*"a" * 100)
    deepest.mkdir(parents=True)
    (deepest / "1.jpg").touch()
    assert files.find_pictures(tmp_path) == [deepest / "1.jpg"]

    (deepest / "a").mkdir()
    with pytest.raises(InputError, match="/a has folders nested more than 100 deep"):
        files.find_pictures(tmp_path)


def test_check_refuses_folders_that_are_nested_deeper_than_python_recurses(tmp_path):
    subprocess.run(["mkdir", "-p", tmp_path.joinpath("cat", *"a" * 1100)], check=True)
    try:
        with pytest.raises(InputError, match="/cat has folders nested more than 100 deep"):
            list(check_folder(tmp_path))
    finally:
        subprocess.run(["rm", "-r", tmp_path / "cat"], check=True)
