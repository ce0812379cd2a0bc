"""The folders that hold pictures without being a class."""

from can_flower.data.discovery import masks
from can_flower.data.files import Folder
from can_flower.data.split_rules import kind_of

HOLDERS = {*masks.IMAGES, "unlabelled", "unlabeled"}


def inside(folder: Folder) -> Folder:
    """Step into a folder's only subfolder if that is ``images/``, or repeats a split's name as archives do.

    A folder named "train" that holds pictures itself is a class, not a split.
    """
    if len(folder.filled) != 1 or ((only := folder.filled[0]).name == "train" and only.pictures):
        return folder
    doubled = only.name.lower() == folder.name.lower() and kind_of(folder.name)
    return only if doubled or only.name.lower() in HOLDERS else folder
