"""The ways in which people sort pictures into folders."""

import os

import pytest

from can_flower.config import DataSettings
from can_flower.data import sources
from can_flower.errors import InputError
from client_app.site.check import check_folder
from tests import support
from tests.support.trees import listed, listing, plant, told


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("train", "valid"),
        ("Train", "Validation"),
        ("training", "testing"),
        ("TRAINING", "eval"),
        ("train", "dev"),
        ("train", "holdout"),
        ("train_images", "test_images"),
        ("TrainSet", "testset"),
        ("train2017", "val2017"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("training_set/training_set", "test_set/test_set"),
        ("train/images", "val/images"),
        ("birds/train", "birds/test"),
        ("archive/Birds v2/data/train", "archive/Birds v2/data/validation"),
    ],
)
def test_splits_go_by_any_usual_name_and_may_be_wrapped(tmp_path, train, test):
    plant(tmp_path, [f"{train}/a/1.jpg", f"{train}/b/2.jpg", f"{test}/a/3.jpg", "README.md", "__MACOSX/a/1.jpg"])

    assert listed(tmp_path, "train") == f"a:{train}/a/1.jpg b:{train}/b/2.jpg"
    assert listed(tmp_path, "test") == f"a:{test}/a/3.jpg"
    assert told(tmp_path) == []


@pytest.mark.parametrize(
    ("others", "test", "said"),
    [
        ("test/a/2.jpg val/a/3.jpg", "a:test/a/2.jpg", "Not used: val, because test takes its place."),
        ("testing/a/2.jpg val/a/3.jpg", "a:val/a/3.jpg", "Not used: testing, because val takes its place."),
        ("testing/a/2.jpg valid/a/3.jpg", "a:testing/a/2.jpg", "Not used: valid, because testing takes its place."),
        ("test/2.jpg val/a/3.jpg", "a:val/a/3.jpg", "Not used: test."),
        ("test/test/2.jpg valid/a/3.jpg", "a:valid/a/3.jpg", "Not used: test."),
        ("test/images/2.jpg", "", "Not used: test."),
        ("train_old/a/2.jpg", "", "Not used: train_old, because train takes its place."),
        ("extra/a/2.jpg docs/a.pdf cover.png", "", "Not used: docs, extra, cover.png."),
        ("train.csv", "", "Not used: train.csv."),
    ],
)
def test_one_split_is_scored_and_what_is_not_used_is_named(tmp_path, others, test, said):
    plant(tmp_path, f"train/a/1.jpg {others}")

    assert (listed(tmp_path, "train"), listed(tmp_path, "test"), told(tmp_path)) == ("a:train/a/1.jpg", test, [said])


@pytest.mark.parametrize(
    "classes",
    [
        "robin/1.jpg wren/2.jpg",
        "robin/day/1.jpg robin/night/2.jpg wren/3.jpg",
        "invalid/1.jpg valid/2.jpg",
        "bus/1.jpg test_tube/2.jpg train/3.jpg",
        "bullet_train/images/1.jpg bus/images/2.jpg",
        "robin/1.jpg",
        "robin/images/1.jpg",
    ],
)
@pytest.mark.parametrize("above", ["", "images/"])
def test_folders_without_splits_are_classes_whatever_their_names(tmp_path, classes, above):
    plant(tmp_path, [above + name for name in classes.split()])

    assert listed(tmp_path, "train") == " ".join(f"{name.split('/')[0]}:{above}{name}" for name in classes.split())
    assert told(tmp_path) == []


@pytest.mark.parametrize(
    ("names", "train", "said"),
    [
        ("birds/a/1.jpg birds/b/2.jpg", "a:birds/a/1.jpg b:birds/b/2.jpg", "The folders in birds are the classes."),
        ("a/1.jpg training/x/2.jpg", "a:a/1.jpg training:training/x/2.jpg", "training is taken for a class"),
        ("a/1.jpg test/2.jpg", "a:a/1.jpg test:test/2.jpg", "test is taken for a class"),
    ],
)
def test_a_doubtful_reading_is_told(tmp_path, names, train, said):
    plant(tmp_path, names)

    assert listed(tmp_path, "train") == train
    assert [line[: len(said)] for line in told(tmp_path)] == [said]


@pytest.mark.parametrize(
    ("names", "train"),
    [
        ("train/robin/day/1.jpg train/robin/night/2.jpg", "robin:train/robin/day/1.jpg robin:train/robin/night/2.jpg"),
        ("train/photos/1.jpg", "photos:train/photos/1.jpg"),
        ("train/train/1.jpg", "train:train/train/1.jpg"),
        ("train.X2/a/1.jpg train.X1/a/2.jpg", "a:train.X1/a/2.jpg a:train.X2/a/1.jpg"),
    ],
)
def test_one_class_in_train_stays_one_class(tmp_path, names, train):
    assert listed(plant(tmp_path, names), "train") == train


def test_a_domain_has_the_same_names_for_splits_but_is_never_unwrapped(tmp_path):
    plant(tmp_path, "day/training/a/1.jpg day/valid/a/2.jpg night/a/near/3.jpg night/a/far/4.jpg")

    assert listed(tmp_path, "train", domains=True) == "a:day/training/a/1.jpg a:night/a/far/4.jpg a:night/a/near/3.jpg"
    assert listed(tmp_path, "test", domains=True) == "a:day/valid/a/2.jpg"
    assert (
        listed(tmp_path, "evaluation", domains=True) == "a:day/valid/a/2.jpg a:night/a/far/4.jpg a:night/a/near/3.jpg"
    )


@pytest.mark.parametrize("names", ["1.jpg", "images/1.jpg", "train/1.jpg test/2.jpg", "train/1.jpg test/2.jpg x/3.jpg"])
def test_pictures_without_labels_are_refused_with_both_remedies(tmp_path, names):
    with pytest.raises(InputError, match=r"no labelled images.*folder for each class.*CSV table"):
        listing(plant(tmp_path, names), "train")


def test_a_site_may_have_no_images_yet(tmp_path):
    (tmp_path / "data/train").mkdir(parents=True)

    assert sources.load(DataSettings(source="folders", path=tmp_path / "data"), "train", tmp_path / "c").counts() == {}


def test_the_seeded_share_of_a_folder_is_the_same_wherever_it_is_unpacked(tmp_path):
    names = [f"{name}/{index}.jpg" for name in "ab" for index in range(100)]
    plant(tmp_path / "plain", names)
    plant(tmp_path / "wrapped/birds", names)

    train, test = (set(listed(tmp_path / "plain", split, test_share=0.2).split()) for split in ("train", "test"))

    assert not train & test and len(train | test) == 200 and 25 < len(test) < 55  # 40, with a deviation of 6.
    assert set(listed(tmp_path / "wrapped", "test", test_share=0.2).replace("birds/", "").split()) == test


def test_copies_are_counted_and_named(tmp_path):
    root = support.write_folders(tmp_path / "data", ["red", "green"], train=3, test=2)
    for source, copy in [("train/red/000", "test/red/x"), ("train/red/001", "train/green/y")]:
        (root / f"{copy}.png").write_bytes((root / f"{source}.png").read_bytes())
    (root / "train/red/z.png").write_bytes((root / "train/red/002.png").read_bytes())  # Harmless.
    data = DataSettings(source="folders", path=root, image_size=8)

    for _ in ("decoded", "cached"):
        train, test = (sources.load(data, split, tmp_path / split).warnings for split in ("train", "test"))
        assert [line.replace(f"{root}/", "") for line in train + test] == [
            "Files that are under two classes, 1 in all: train/green/y.png (green) = train/red/001.png (red).",
            "Test images that are training images too, 1 of 5: test/red/x.png = train/red/000.png.",
        ]
    assert {"  test/red/x.png = train/red/000.png", "  train/green/y.png (green) = train/red/001.png (red)"} <= {
        line.replace(f"{root}/", "") for line in check_folder(root)
    }


def test_files_of_one_size_that_differ_in_one_byte_are_not_copies(tmp_path):
    for index, name in enumerate(["train/a/1.bmp", "train/b/2.bmp", "test/a/3.bmp"]):
        (plant(tmp_path, name) / name).write_bytes(bytes([index]) + bytes(20_000))
    data = DataSettings(source="folders", path=tmp_path, image_size=8)

    assert [sources.load(data, split, tmp_path / ".cache").warnings for split in ("train", "test")] == [(), ()]


def test_names_in_latin_1_give_messages_that_can_be_sent(tmp_path):
    root, latin = support.write_folders(tmp_path / "data", ["red"], train=1, test=0), os.fsdecode(b"caf\xe9")
    support.write_class(root / "train/red" / latin, support.pictures("red", 1, seed=1))
    (root / latin).mkdir()
    (root / "train/red" / f"{latin}.png").touch()
    data = DataSettings(source="folders", path=root, image_size=8)

    collection = sources.load(data, "train", tmp_path / "cache")

    assert collection.counts() == {"red": 2}
    assert [b"caf\\udce9" in line.encode() for line in collection.notes + collection.warnings] == [True, True]
    (root / "train/red" / latin).rename(root / "train" / latin)
    with pytest.raises(InputError, match=r"train/caf\\udce9 is not UTF-8. Rename it"):
        sources.load(data, "train", tmp_path / "cache")
