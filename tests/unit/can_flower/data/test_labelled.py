"""Which images of a source a model is judged on."""

import numpy as np
import pytest

from can_flower.config import DataSettings
from can_flower.data import sources
from can_flower.errors import InputError
from tests import support


def labelled(path, **changes):
    data = DataSettings(source="npz" if path.suffix else "folders", path=path, image_size=8, **changes)
    return sources.labelled(data, path.with_name("cache"))


def test_the_test_split_is_judged_if_there_is_one(tmp_path, npz):
    folder = labelled(support.write_folders(tmp_path / "data", ["red"], train=3, test=2))

    assert (folder.counts(), folder.warnings) == ({"red": 2}, ())
    assert labelled(npz).counts() == dict.fromkeys(support.COLOURS, 10)


def test_all_of_an_unsplit_folder_is_judged(tmp_path):
    support.write_class(tmp_path / "data/red", support.pictures("red", 30))

    collection = labelled(tmp_path / "data")

    assert (collection.counts(), collection.warnings) == ({"red": 30}, ())


def test_training_images_are_judged_only_with_a_warning(tmp_path):
    np.savez(tmp_path / "data.npz", x_train=support.pictures("red", 3), y_train=[0, 0, 0], class_names=["red"])

    for path in (support.write_folders(tmp_path / "data", ["red"], train=3, test=0), tmp_path / "data.npz"):
        collection = labelled(path)

        assert collection.counts() == {"red": 3}
        assert collection.warnings == (f"{path} has no test images, so its training images are scored.",)


def test_a_folder_without_labels_is_refused(tmp_path):
    support.write_class(tmp_path / "data", support.pictures("red", 2))

    with pytest.raises(InputError, match="data has no labelled images"):
        labelled(tmp_path / "data")
