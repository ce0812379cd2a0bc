import numpy as np
import pytest
from PIL import Image

from can_flower.config import DataSettings
from can_flower.data import files, folders, pictures, sources
from can_flower.data.tasks import require_distinct_domains
from can_flower.errors import InputError
from tests import support


def load(root, cache):
    return sources.load(DataSettings(source="folders", path=root, image_size=8), "train", cache)


ORANGE = (240, 120, 0)


def plain(mode, size=(12, 9)):
    return Image.new("RGB", size, ORANGE).convert(mode, palette=Image.Palette.ADAPTIVE)


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("a.JPG", plain("RGB"), ORANGE),
        ("a.jpeg", plain("CMYK"), ORANGE),
        ("a.tif", plain("CMYK", (3, 40)), ORANGE),
        ("a.bmp", plain("P"), ORANGE),
        ("a.webp", plain("RGB"), ORANGE),
        ("a.png", plain("RGBA"), ORANGE),
        ("clear.png", Image.new("RGBA", (5, 5), (0, 0, 0, 0)), (255, 255, 255)),
        ("grey.png", Image.new("L", (5, 5), 77), (77, 77, 77)),
        ("deep.png", Image.fromarray(np.full((5, 5), 100 * 257, np.uint16)), (100, 100, 100)),
        ("deep.tiff", Image.fromarray(np.full((5, 5), 100 * 257, np.uint16)), (100, 100, 100)),
        ("float.tif", Image.fromarray(np.full((5, 5), 0.2, np.float32)), (51, 51, 51)),
    ],
)
def test_a_file_is_read_as_a_viewer_shows_it(tmp_path, name, image, colour):
    image.save(tmp_path / name)

    (path,) = files.find_pictures(tmp_path)

    assert np.abs(pictures.read_picture(path, 8).astype(int) - np.full((8, 8, 3), colour)).max() <= 3


def test_an_exif_rotation_is_applied(tmp_path):
    image, exif = Image.new("L", (8, 8)), Image.Exif()
    image.paste(255, (0, 0, 8, 4))
    exif[0x0112] = 6  # Turn a quarter clockwise: the white top goes to the right.
    image.save(tmp_path / "a.png", exif=exif)

    assert pictures.read_picture(tmp_path / "a.png", 8)[6, :, 0].tolist() == [0] * 4 + [255] * 4


def test_clutter_is_ignored_and_broken_files_are_named(tmp_path):
    train = support.write_folders(tmp_path, ["red"], train=2) / "train"
    for folder in (".ipynb_checkpoints", "__MACOSX", "red/.ipynb_checkpoints", "red/__MACOSX"):
        support.write_class(train / folder, support.pictures("red", 1))
    for name in (".DS_Store", "notes.txt", "red/._x.jpg", "red/Thumbs.db", "red/notes.txt"):
        (train / name).write_text("clutter")
    (train / "red/loop").symlink_to(train / "red")
    (train / "red/empty.jpg").touch()
    (train / "red/cut.png").write_bytes((train / "red/000.png").read_bytes()[:90])
    (train / "red/gone.png").symlink_to("nowhere")

    collection = load(train.parent, tmp_path / "cache")

    assert collection.counts() == {"red": 2}
    assert [note.split(": ")[0] for note in collection.notes] == [
        str(train / "red" / name) for name in ("cut.png", "empty.jpg", "gone.png", "loop")
    ]
    assert collection.warnings == (f"Not used: {train}/red/notes.txt, {train}/notes.txt.",)


def test_images_are_decoded_once_and_again_when_they_change(tmp_path, monkeypatch):
    train, decoded = support.write_folders(tmp_path, ["red"], train=3) / "train", []
    monkeypatch.setattr(folders, "decode", lambda *given: decoded.append(1) or pictures.decode(*given))

    for _ in range(2):
        assert isinstance(load(train.parent, tmp_path / "cache").pixels, np.memmap)
    assert len(decoded) == 3

    (train / "red/000.png").unlink()
    assert (load(train.parent, tmp_path / "cache").pixels == support.pictures("red", 3)[1:]).all()
    assert len(list((tmp_path / "cache").glob("*.pixels"))) == 1


def test_composed_and_decomposed_accents_are_one_class(tmp_path):
    train = support.write_folders(tmp_path, ["caf\u00e9", "cafe\u0301"], train=2) / "train"

    assert load(train.parent, tmp_path / "cache").counts() == {"caf\u00e9": 4}


def test_domains_that_differ_in_case_are_both_named():
    with pytest.raises(InputError, match=r"'Day' \(north\) and 'day' \(south\)"):
        require_distinct_domains({"north": ["Day"], "south": ["day"]}, [])


@pytest.mark.parametrize("side", [8_001, 20_000])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_picture_past_the_limit_is_refused_from_its_header(tmp_path, side):
    (tmp_path / "huge.pgm").write_text(f"P5 {side} {side} 255\n")

    with pytest.raises(InputError, match=r"huge\.pgm has more than 64,000,000 pixels"):
        pictures.read_picture(tmp_path / "huge.pgm", 8)


def test_too_many_classes_are_refused(tmp_path):
    for index in range(10_001):
        (tmp_path / "train" / str(index)).mkdir(parents=True)

    with pytest.raises(InputError, match="10,001 classes; the limit is 10,000"):
        load(tmp_path, tmp_path / "cache")
