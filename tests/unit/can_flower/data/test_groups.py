"""Pictures that belong together."""

import numpy as np
import pytest

from can_flower.config import DataSettings
from can_flower.data import near_copies, npz, sources
from tests import support
from tests.support import shots
from tests.support.trees import listing, plant, told, understood


def test_each_image_of_a_site_knows_its_group_and_one_without_is_its_own(tmp_path):
    for folder in ("green", "red/ann", "red/bob", "white/ann"):
        support.write_class(tmp_path / "data/train" / folder, support.pictures("red", 2))
    (tmp_path / "data/train/red/ann/0.png").touch()  # A skipped file shifts no other's group.
    data = DataSettings(source="folders", path=tmp_path / "data", image_size=8, group="folder")

    dataset = sources.load(data, "train", tmp_path / "cache")
    images = dataset.select(np.arange(8), dataset.labels, data, support.CPU)

    groups = images.groups.tolist()
    assert [groups.index(each) for each in groups] == [0, 1, 2, 2, 4, 4, 2, 2]
    assert images.subset([7, 0]).groups.tolist() == [groups[2], groups[0]]


@pytest.mark.parametrize(
    ("headings", "changes", "said"),
    [
        ("lesion_id,other", {}, "12, by the column 'lesion_id'"),
        ("lesion_id,Patient ID", {}, "6, by the column 'Patient ID'"),
        ("observation_id,MRN", {}, "6, by the column 'MRN'"),
        ("observation_id,plant", {}, "12, by the column 'observation_id'"),
        ("seq_id,subject", {}, "12, by the column 'seq_id'"),
        ("lesion_id,Kamera", {"group": "kamera"}, "6, by the column 'Kamera'"),
        ("lesion_id,other", {"group": "none"}, "none, as data.group says"),
    ],
)
def test_the_widest_plain_column_gives_the_groups_unless_one_is_set(tmp_path, headings, changes, said):
    plant(tmp_path, [f"i/{number}.jpg" for number in range(24)])
    rows = [f"{number}.jpg,{'ab'[number % 2]},{number // 2},{number // 4}" for number in range(24)]
    (tmp_path / "labels.csv").write_text("\n".join([f"file,label,{headings}", *rows]))

    assert understood(tmp_path, **changes)[-1] == f"Groups: {said}."


def test_a_table_gives_groups_to_class_folders_however_it_spells_them(tmp_path):
    plant(tmp_path, "train/a/1.jpg train/a/2.jpg train/b/3.jpg train/b/4.jpg train/b/5.jpg test/a/6.jpg")
    table = "file,patient\n1.jpg,007\n2.jpg,7.0\n3.jpg,\uff17\n4.jpg,NA\n5.jpg,NA\n6.jpg,7"
    (tmp_path / "people.csv").write_text(table)

    assert understood(tmp_path)[-1] == "Groups: 1, by the column 'patient'. 2 pictures have none."
    assert "1 test pictures share a group with training pictures" in told(tmp_path)[0]


@pytest.mark.parametrize(
    ("folders", "said"),
    [
        ("ann bob cy di ed flo gus hal", "Groups: 8, by folder."),
        ("patient_1 patient_2", "Groups: 2, by folder."),
        ("day night", "Groups: none. If each folder"),
    ],
)
def test_folders_in_the_classes_are_groups_if_they_are_many_or_named_so(tmp_path, folders, said):
    plant(tmp_path, ["b/1.jpg", *(f"a/{folder}/visit/1.jpg" for folder in folders.split())])

    assert understood(tmp_path)[-1].startswith(said)


@pytest.mark.parametrize("seed", range(8))
def test_few_groups_that_span_classes_and_domains_are_split_whole_and_leave_each_class_to_learn(tmp_path, seed):
    plant(tmp_path, [*(f"{d}/{c}/{group}/1.jpg" for d in "xy" for c in "ab" for group in "pq"), "y/rare/p/1.jpg"])

    test = listing(tmp_path, "test", domains=True, group="folder", test_share=0.5, split_seed=seed).files

    # Group p has all of the rare class, so q is the only one that can be tested on.
    assert [path.parent.name for paths in test.values() for path in paths] == ["q"] * 4


def test_one_group_leaves_no_test_pictures_and_the_remedy_gives_some(tmp_path):
    plant(tmp_path, [f"{name}/patient_1/{number}.jpg" for name in "ab" for number in range(20)])

    assert not listing(tmp_path, "test", test_share=0.2).files
    assert "set data.group=none" in told(tmp_path, test_share=0.2)[0]
    assert listing(tmp_path, "test", test_share=0.2, group="none").files


@pytest.mark.parametrize("key", ["patient_id", None])
def test_an_npz_keeps_groups_or_near_copies_on_one_side_of_each_split(tmp_path, key):
    numbers, _, labels, pixels = map(np.array, zip(*shots.lesions(40), strict=True))
    pixels[:, 0, 0, 0] = numbers
    np.savez(tmp_path / "data.npz", images=pixels, labels=labels, **({key: numbers} if key else {}))
    data = DataSettings(source="npz", path=tmp_path / "data.npz", separate_copies=not key)

    train, test = (sources.load(data, split, tmp_path) for split in ("train", "test"))
    held = train.held_out(0.3, with_copies=None if key else np.ones(len(train.labels), bool))

    for side in (test.pixels, train.pixels[held], train.pixels[~held]):
        assert set(np.unique(side[:, 0, 0, 0], return_counts=True)[1]) == {4}


def test_test_pictures_that_were_saved_again_are_not_scored_and_the_others_are(tmp_path):
    for number in range(12):
        shots.save(tmp_path / f"train/a/{number}.png", shots.scene(number, 32))
        shots.save(tmp_path / f"test/a/{number}.png", shots.scene(100 + number, 32))
    copies = {"jpeg.jpg": shots.scene(0, 32), "large.png": shots.scene(1, 50), "dark.png": shots.scene(2, 32) // 2}
    for name, pixels in (copies | {"mirrored.png": shots.scene(3, 32)[:, ::-1]}).items():
        shots.save(tmp_path / "test/a" / name, pixels)

    found = listing(tmp_path, "test")

    assert {copy.stem: int(path.stem) for copy, path in found.copies.items()} == {
        "jpeg": 0,
        "large": 1,
        "dark": 2,
        "mirrored": 3,
    }
    assert len(found.files["", "a"]) == 12 and found.warnings[0].startswith("4 of 16 test pictures are copies or near")
    assert len(listing(tmp_path, "test", separate_copies=False).files["", "a"]) == 16


@pytest.mark.parametrize(("copies", "benchmark", "scored"), [(1, 5000, 59), (1, 60, 60), (6, 60, 54)])
def test_copies_among_test_arrays_are_scored_only_if_a_benchmark_has_few(
    tmp_path, monkeypatch, copies, benchmark, scored
):
    monkeypatch.setattr(npz, "BENCHMARK_SIZE", benchmark)
    pixels = np.stack([shots.scene(number) for number in range(120 - copies)])
    np.savez(tmp_path / "data.npz", x_train=pixels[:60], y_train=[0] * 60, x_test=pixels[-60:], y_test=[0] * 60)

    test = sources.load(DataSettings(source="npz", path=tmp_path / "data.npz"), "test", tmp_path)

    assert len(test.labels) == scored and test.warnings[0].startswith(f"{copies} of 60 test pictures are copies")


def test_pictures_that_are_all_alike_are_no_copies(tmp_path):
    digits = sources.load(DataSettings(image_size=8), "train", tmp_path)
    noisy = (shots.scene(0, 8) + np.random.default_rng(0).integers(-3, 4, (200, 8, 8, 3))).astype(np.uint8)

    assert (digits.leaders == np.arange(1437)).all()
    assert (near_copies.leaders(noisy, [np.arange(200)]) == np.arange(200)).all()


def test_copies_are_found_in_a_class_that_is_searched_in_blocks():
    random = np.random.default_rng(0)
    originals = random.integers(40, 216, (1100, 8, 8, 3))
    thumbnails = np.concatenate([originals, originals[:50] + random.integers(-4, 5, (50, 8, 8, 3))]).astype(np.uint8)

    assert near_copies.leaders(thumbnails, [np.arange(1150)]).tolist() == [*range(1100), *range(50)]
