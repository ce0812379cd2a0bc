"""The ways in which people sort pictures into folders."""

import os

import pytest

from can_flower.config import DataSettings
from can_flower.data import sources
from can_flower.errors import ChoiceError, InputError
from client_app.site.check import check_folder
from tests import support
from tests.support.trees import listed, listing, plant, told, understood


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
    assert told(tmp_path) == ["Not used: README.md."]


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
            "1 of 5 test pictures are copies or near copies of training pictures, and are not scored: "
            "test/red/x.png = train/red/000.png.",
        ]
    assert sources.load(data, "test", tmp_path / "test").counts() == {"green": 2, "red": 2}
    lines = [line.replace(f"{root}/", "") for line in check_folder(root)]
    assert "  train/green/y.png (green) = train/red/001.png (red)" in lines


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


@pytest.mark.parametrize(
    ("pictures", "masks", "named"),
    [
        ("a/images/1.jpg b/images/1.jpg", "a/masks/1.jpg b/masks/1.jpg", "a/masks, b/masks"),
        ("a/images/1.jpg b/images/2.jpg", "a/Umrisse/1.png b/LungMasks/m2.png", "a/Umrisse, b/LungMasks"),
        ("a/1.jpg b/2.jpg", "a/1_mask.png a/1_mask_2.png b/gt/2.png", "a/1_mask.png, a/1_mask_2.png, b/gt/2.png"),
        ("a/img_1.jpg b/2.jpg", "a/mask_1.png b/seg-2.png", "a/mask_1.png, b/seg-2.png"),
        ("images/a/1.jpg images/b/2.jpg", "segmentations/a/1.png segmentations/b/2.png", "segmentations"),
    ],
)
def test_masks_are_left_out_and_named(tmp_path, pictures, masks, named):
    plant(tmp_path, f"{pictures} {masks}")

    assert listed(tmp_path, "train") == "a:{} b:{}".format(*pictures.split())
    assert told(tmp_path) == [f"Left out as masks of the pictures beside them: {named}."]


def test_classes_that_are_named_for_masks_stay(tmp_path):
    plant(tmp_path, "gloves/1.jpg masks/1.jpg masks/red_mask.jpg")

    assert listed(tmp_path, "train") == "gloves:gloves/1.jpg masks:masks/1.jpg masks:masks/red_mask.jpg"


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ({"meta/train.txt": "a/1\nb c/3\n"}, {"meta/test.txt": "a/2\n"}),
        ({"trainlist.txt": "images/a/1.jpg 0\r\nimages/b c/3.jpg 1"}, {"val_files.txt": "images/a/2.jpg 0"}),
        ({"splits.csv": "image,split\n1.jpg,train\n2.jpg,test\n3.jpg,train"}, {}),
        ({"split.json": '{"train": ["a/1.jpg", "b c/3.jpg"], "test": ["a/2.jpg"]}'}, {}),
        ({"meta/main/train_val.txt": "1\n3"}, {"meta/main/test.txt": "2"}),
        ({"train_test_split.txt": "1 0\n2 1\n3 1"}, {"images.txt": "1 a/2.jpg\n2 b c/3.jpg\n3 a/1.jpg"}),
    ],
)
def test_lists_give_the_split_of_class_folders(tmp_path, train, test):
    plant(tmp_path, ["images/a/1.jpg", "images/a/2.jpg", "images/a/4.jpg", "images/b c/3.jpg", "meta/main/.keep"])
    for name, text in (train | test).items():
        (tmp_path / name).write_text(text)

    assert listed(tmp_path, "train", test_share=0.5) == "a:images/a/1.jpg b c:images/b c/3.jpg"
    assert listed(tmp_path, "test", test_share=0.5) == "a:images/a/2.jpg"
    assert f"images/a/4.jpg: not in {min(train).rpartition('/')[2]}" in told(tmp_path)
    assert len(listed(tmp_path, "train", split_lists=False).split(".jpg")) == 4 + 1


@pytest.mark.parametrize("tables", [{}, {"labels.csv": "file,label\n1.jpg,a\n2.jpg,a\n3.jpg,b"}])
def test_a_list_of_test_pictures_alone_leaves_the_others_to_train_on(tmp_path, tables):
    plant(tmp_path, "a/1.jpg a/2.jpg b/3.jpg")
    for name, text in (tables | {"test.txt": "a/2.jpg"}).items():
        (tmp_path / name).write_text(text)

    assert (listed(tmp_path, "train"), listed(tmp_path, "test")) == ("a:a/1.jpg b:b/3.jpg", "a:a/2.jpg")


def test_lists_that_lie_beside_the_masks_are_read(tmp_path):
    plant(tmp_path, "images/a/x.jpg images/b/y.jpg annotations/trimaps/x.png annotations/trimaps/y.png")
    (tmp_path / "annotations/test.txt").write_text("y")

    assert (listed(tmp_path, "train"), listed(tmp_path, "test")) == ("a:images/a/x.jpg", "b:images/b/y.jpg")


def test_two_levels_that_may_both_be_the_classes_stop_until_the_user_chooses(tmp_path):
    plant(tmp_path / "open", [f"{site}/{name}/1.jpg" for site in ("north", "south") for name in "ab"])
    plant(tmp_path / "batches", [f"{name}/batch_{number}/1.jpg" for number in (1, 2) for name in "ab"])

    def classes(folder, **changes):
        return [name for _, name in listing(tmp_path / folder, "train", **changes).files]

    with pytest.raises(ChoiceError, match=r"holds a, b.*label=folder.*site_folders=true.*domains=true.*group=top"):
        classes("open")
    assert classes("open", label="folder") == classes("open", group="none") == ["north", "south"]
    assert classes("open", group="top") == classes("open/north") == classes("batches") == ["a", "b"]
    assert classes("open", domains=True) == ["a", "b", "a", "b"]


def test_each_class_may_have_its_own_splits(tmp_path):
    plant(tmp_path, "a/train/1.jpg a/test/2.jpg b/train/3.jpg")

    assert (listed(tmp_path, "train"), listed(tmp_path, "test")) == (
        "a:a/train/1.jpg b:b/train/3.jpg",
        "a:a/test/2.jpg",
    )


@pytest.mark.parametrize("with_table", [False, True])
def test_sites_are_not_taken_for_classes(tmp_path, with_table):
    for site in ("north", "south"):
        for name in ("red", "green"):
            support.write_class(
                tmp_path / site / ("images" if with_table else "train") / name, support.pictures(name, 1)
            )
        if with_table:
            (tmp_path / site / "labels.csv").write_text("file,label\nred/000.png,red\ngreen/000.png,green")

    lines = [" ".join(line.split()) for line in check_folder(tmp_path)]

    assert lines[0].startswith("Layout: 2 sites") and lines.count("2 0 in 2 classes") == 2
    with pytest.raises(InputError, match=r"holds sites or domains, not classes: north, south.*data\.site_folders=true"):
        listing(tmp_path, "train")


@pytest.mark.parametrize("target", ["..", "../..", "../b"])
def test_a_link_to_other_classes_is_named_and_not_followed(tmp_path, target):
    root = plant(tmp_path / "data", "a/1.jpg b/2.jpg")
    (root / "a/loop").symlink_to(target)

    assert listed(root, "train") == "a:a/1.jpg b:b/2.jpg"
    assert [line.partition(" to ")[0] for line in told(root)] == ["a/loop: a link"]


def test_a_link_to_pictures_elsewhere_is_followed(tmp_path):
    plant(tmp_path, "all/a/1.jpg train/b/2.jpg")
    (tmp_path / "train/a").symlink_to("../all/a")

    assert listed(tmp_path, "train") == "a:train/a/1.jpg b:train/b/2.jpg"


def test_groups_above_the_classes_are_read_so_if_their_names_say_it_and_else_asked_about(tmp_path):
    plant(tmp_path / "named", [f"Patient {number}/{name}/1.jpg" for number in range(4) for name in "ab"])
    plant(tmp_path / "numbered", [f"{number}/{name}/1.jpg" for number in range(4) for name in "ab"])

    def classes(folder, **changes):
        return "".join(name for _, name in listing(tmp_path / folder, "train", **changes).files)

    assert (
        classes("named") == classes("numbered", group="top") == "ab" and classes("numbered", label="folder") == "0123"
    )
    assert understood(tmp_path / "named")[-1] == "Groups: 4, by the folders above the classes."
    with pytest.raises(ChoiceError, match=r"data\.label=folder .* data\.group=top"):
        classes("numbered")


def test_every_file_that_is_not_read_is_named(tmp_path):
    support.write_folders(tmp_path, ["red"], train=1, test=0)
    names = ["train/red/clip.mp4", "train/red/IMG_1", *(f"train/red/{number}.xml" for number in range(5))]
    plant(tmp_path, names)

    said = "\n".join(check_folder(tmp_path))

    assert [name for name in names if name not in said] == []
