"""Image folders, ``train/<class>/`` and ``test/<class>/``, decoded once into a memory-mapped cache."""

import hashlib
import json
import os
from pathlib import Path

import numpy as np
from filelock import FileLock

from can_flower.config import MAXIMUM_CLASSES, normal_name
from can_flower.data.collection import Collection
from can_flower.data.pictures import UnreadableError, find_pictures, is_clutter, is_picture, read_picture
from can_flower.errors import InputError
from can_flower.storage import write_atomically

SPLIT_NAMES = {"train": ("train",), "test": ("test", "val")}


def split_folder(root: Path, split: str) -> Path | None:
    """The folder of a split, in whatever case it is spelt. ``val/`` stands in for a missing ``test/``."""
    if not root.is_dir():
        raise InputError(f"{root} is not a folder.")
    present = {path.name.lower(): path for path in sorted(root.iterdir()) if path.is_dir()}
    return next((present[name] for name in SPLIT_NAMES[split] if name in present), None)


def scan(folder: Path) -> tuple[dict[str, list[Path]], list[str]]:
    """Each class's image files, and notes on what was passed over."""
    entries = [path for path in sorted(folder.iterdir()) if not is_clutter(path.name)]
    classes = [path for path in entries if path.is_dir()]
    if len(classes) > MAXIMUM_CLASSES:
        raise InputError(f"{folder} has {len(classes):,} classes; the limit is {MAXIMUM_CLASSES:,}.")
    files: dict[str, list[Path]] = {}
    for path in classes:
        if any("\ud800" <= character <= "\udfff" for character in path.name):
            raise InputError(f"The name of the class folder {path} is not UTF-8. Rename it.")
        files.setdefault(normal_name(path.name), []).extend(find_pictures(path))
    notes = [f"{folder / name}: no images" for name, paths in files.items() if not paths]
    notes += [f"{path}: not inside a class's folder" for path in entries if is_picture(path) and path.is_file()]
    return {name: files[name] for name in sorted(files) if files[name]}, notes


def load(folder: Path, size: int, cache: Path) -> Collection:
    """Decode a split, unless ``cache`` already has these very files. It holds one split at a time."""
    files, notes = scan(folder)
    stamps = [(str(path), _stamp(path)) for paths in files.values() for path in paths]
    key = hashlib.sha256(json.dumps([size, stamps]).encode()).hexdigest()
    pixels_path, index_path = cache / f"{key}.pixels", cache / f"{key}.json"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "lock"):
        if not (index_path.exists() and pixels_path.exists()):
            for stale in [*cache.glob("*.json"), *cache.glob("*.pixels")]:
                stale.unlink()
            write_atomically(index_path, json.dumps(_decode(files, size, pixels_path)).encode())
        index = json.loads(index_path.read_bytes())
    labels = np.array(index["labels"], dtype=np.int64)
    shape = (len(labels), size, size, 3)
    pixels = np.memmap(pixels_path, np.uint8, "c", shape=shape) if len(labels) else np.empty(shape, np.uint8)
    return Collection(pixels, labels, list(files), (*index["skipped"], *notes))


def _stamp(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:  # A broken link, which decoding reports.
        return None
    return status.st_size, status.st_mtime_ns


def _decode(files: dict[str, list[Path]], size: int, target: Path) -> dict[str, list[int] | list[str]]:
    labels, skipped = [], []
    with target.open("wb") as output:
        for label, paths in enumerate(files.values()):
            for path in paths:
                try:
                    output.write(read_picture(path, size).tobytes())
                    labels.append(label)
                except UnreadableError as error:
                    skipped.append(str(error))
        output.flush()
        os.fsync(output.fileno())
    return {"labels": labels, "skipped": skipped}
