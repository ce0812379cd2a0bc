"""Masks and other pictures that are made from the real ones, and are not to be learnt."""

import re
from collections.abc import Iterable
from pathlib import Path

from can_flower.data.files import Folder
from can_flower.data.split_rules import kind_of, words_of

IMAGES = {"images", "image", "imgs", "img", "jpegimages"}
MASK = "masks?|segs?|segmentations?|gt|groundtruths?|annotations?|labels?|trimaps?|thumbs|thumbnails?"
MASK_ENDING = re.compile(rf"[ _.-]({MASK})([ _-]?\d+)?$", re.IGNORECASE)
MASK_START = re.compile(rf"^({MASK})[ _.-]", re.IGNORECASE)
START = re.compile(rf"^({MASK}|image|img)[ _.-]", re.IGNORECASE)


def beside_images(folder: Folder) -> list[Folder]:
    """Return the subfolders that lie beside ``images/`` and are named for masks, or have the same file names."""
    images = next((each for each in folder.filled if each.name.lower() in IMAGES), None)
    if not images or len(folder.filled) < 2:
        return []
    stems = _stems(images.all_pictures)

    def is_made_from_them(other: Folder) -> bool:
        if kind_of(other.name) or IMAGES.intersection(words_of(other.name)):
            return False
        own = _stems(other.all_pictures)
        return len(own & stems) >= 0.9 * len(own | stems)

    others = [each for each in folder.filled if each is not images]
    return [each for each in others if _is_mask_folder(each.name) or is_made_from_them(each)]


def within_class(folder: Folder) -> set[Path]:
    """Return a class's pictures whose folder or name says that they are the mask of another of its pictures."""
    inner = [each for below in folder.folders for each in below.walk() if _is_mask_folder(each.name)]
    marked = {path for each in inner for path in each.all_pictures}
    marked.update(path for path in folder.all_pictures if MASK_ENDING.search(path.stem))
    if not _is_mask_folder(folder.name):
        marked.update(path for path in folder.all_pictures if MASK_START.match(path.stem))
    stems = _stems(path for path in folder.all_pictures if path not in marked) if marked else set()
    return {path for path in marked if _stems([path]) <= stems}


def _is_mask_folder(name: str) -> bool:
    words = words_of(name)
    return any(re.fullmatch(MASK, word) for word in [*words, "".join(words)])


def _stems(pictures: Iterable[Path]) -> set[str]:
    return {START.sub("", MASK_ENDING.sub("", path.stem)).lower() for path in pictures}
