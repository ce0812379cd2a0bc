"""Pictures that belong together."""

import numpy as np

from can_flower.config import DataSettings
from can_flower.data import sources
from tests import support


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
