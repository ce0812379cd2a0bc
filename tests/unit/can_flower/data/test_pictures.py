"""Pictures of more than 8 bits, of rarer formats, and with odd tags."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from can_flower.config import DataSettings
from can_flower.data import files, pictures, sources
from can_flower.errors import InputError
from client_app.site.check import check_folder

RAMP = np.arange(0, 256, 4).reshape(8, 8)


def load(root, images, **changes):
    (root / "data/train/a").mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(images):
        Image.fromarray(image).save(root / f"data/train/a/{index:02}.tif")
    data = DataSettings(source="folders", path=root / "data", image_size=8, **changes)
    return sources.load(data, "train", root / "cache")


def in_bits(bits, dtype=np.uint16):
    return (RAMP * (2**bits - 1) / 255).round().astype(dtype)


@pytest.mark.parametrize(("bits", "dtype"), [(8, np.int32), (10, np.uint16), (12, np.int32), (14, np.uint16)])
def test_unused_bits_are_told_and_the_setting_gives_the_8_bit_copy(tmp_path, bits, dtype):
    (warning,) = load(tmp_path, [in_bits(bits, dtype)]).warnings
    mended = load(tmp_path, [], bits=bits)

    assert f"data.bits={bits}," in warning and warning in check_folder(tmp_path / "data")
    assert (mended.pixels[0, ..., 0] == RAMP).all() and not mended.warnings


def test_one_dark_picture_among_bright_ones_is_no_fault_but_one_bright_one_hides_nothing(tmp_path):
    assert not load(tmp_path, [in_bits(12), in_bits(16)]).warnings
    assert load(tmp_path, [in_bits(12)] * 9 + [in_bits(16)]).warnings[0].startswith("9 of 10 16-bit pictures")
    assert not load(tmp_path, [], bits=16).warnings


def test_a_value_beyond_the_set_bits_stops_the_run(tmp_path):
    with pytest.raises(InputError, match=r"00\.tif: .* to 4096, beyond data\.bits=12\. Set data\.bits=14"):
        load(tmp_path, [np.full((8, 8), 4096, np.uint16)], bits=12)


def deep_png(levels):
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in levels))
    header = struct.pack(">IIBBBBB", 8, 8, 16, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")


def tiff(levels, *, signed=False, packed=False):
    content = zlib.compress(levels.tobytes()) if packed else levels.tobytes()
    channels = levels.size // 64
    tags = {256: 8, 257: 8, 258: 8 * levels.itemsize, 259: 8 if packed else 1, 262: 2 if channels == 3 else 1}
    tags |= {273: 8, 277: channels, 278: 8, 279: len(content), 339: 2 if signed else 1}
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    return b"II*\0" + struct.pack("<I", 8 + len(content)) + content + struct.pack("<H", len(tags)) + entries + bytes(4)


@pytest.mark.parametrize("encode", [deep_png, tiff, lambda levels: tiff(levels, packed=True)])
def test_12_bits_of_colour_are_told_and_read_whole(tmp_path, encode):
    (tmp_path / "data/train/a").mkdir(parents=True)
    (tmp_path / "data/train/a/1.tif").write_bytes(encode(np.dstack([in_bits(12), in_bits(12).T, 0 * in_bits(12)])))

    assert "data.bits=12" in load(tmp_path, []).warnings[0]
    assert (load(tmp_path, [], bits=12).pixels[0] == np.dstack([RAMP, RAMP.T, 0 * RAMP])).all()


def test_a_signed_tiff_is_read_unless_it_is_negative(tmp_path):
    (tmp_path / "up.tif").write_bytes(tiff(in_bits(12, np.int16), signed=True))
    (tmp_path / "down.tif").write_bytes(tiff((RAMP - 1000).astype(np.int16), signed=True))

    assert (pictures.read_picture(tmp_path / "up.tif", 8, 12)[..., 0] == RAMP).all()
    with pytest.raises(pictures.UnreadableError, match=r"down\.tif: its values run from -1000 to -748.*Rescale"):
        pictures.read_picture(tmp_path / "down.tif", 8)


@pytest.mark.parametrize(("white", "bits"), [(1, None), (255, None), (4095, 12), (1, 12)])
def test_floats_are_read_on_their_usual_scales(tmp_path, white, bits):
    assert (load(tmp_path, [(RAMP * white / 255).astype(np.float32)], bits=bits).pixels[0, ..., 0] == RAMP).all()


@pytest.mark.parametrize(
    ("value", "note"),
    [
        (np.float32(1.1), "white may be 1 or 255"),
        (np.float32(4000), "Set data.bits=12"),
        (np.float32("nan"), "from nan"),
        (np.int32(70_000), "to 70000, not within 0..65535"),
    ],
)
def test_values_without_a_clear_scale_are_named(tmp_path, value, note):
    collection = load(tmp_path, [np.full((8, 8), value)])

    assert not collection.counts() and note in collection.notes[0]


@pytest.mark.parametrize("suffix", ["pnm", "jp2", "j2k", "jpe", "avif", "tga", "pcx", "qoi", "sgi", "dds", "dib"])
def test_rarer_formats_are_read(tmp_path, suffix):
    Image.new("RGB", (8, 8), (240, 120, 0)).save(tmp_path / f"a.{suffix}")

    (path,) = files.find_pictures(tmp_path)

    assert np.abs(pictures.read_picture(path, 8) - np.array([240, 120, 0])).max() <= 3


def test_other_pictures_are_named_and_postscript_is_never_opened(tmp_path):
    (tmp_path / "data/train/a").mkdir(parents=True)
    for name in ("a.eps", "b.ico"):
        Image.new("RGB", (16, 16)).save(tmp_path / "data/train/a" / name)
    (tmp_path / "data/train/a/c.svg").write_text("<svg/>")

    assert [note.partition(": ")[2][:20] for note in load(tmp_path, []).notes] == ["empty, or in a forma"] * 3


def with_exif(exif, kind):
    image, file = Image.new("L", (8, 8)), io.BytesIO()
    image.paste(255, (0, 0, 8, 4))
    image.save(file, kind, exif=exif, quality=100)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_picture_is_upright_though_its_resolution_is_stored_as_text(tmp_path, kind):
    tags = struct.pack("<HHIHH", 0x112, 3, 1, 6, 0) + struct.pack("<HHI4s", 0x11A, 2, 3, b"72")
    (tmp_path / "a").write_bytes(with_exif(b"Exif\0\0II*\0\x08\0\0\0\x02\0" + tags + bytes(4), kind))

    assert (pictures.read_picture(tmp_path / "a", 8)[6, :, 0] > 127).tolist() == [False] * 4 + [True] * 4


def test_a_picture_with_damaged_exif_is_read_as_it_lies(tmp_path):
    (tmp_path / "a").write_bytes(with_exif(b"Exif\0\0nonsense", "PNG"))

    assert pictures.read_picture(tmp_path / "a", 8)[:, 6, 0].tolist() == [255] * 4 + [0] * 4
