"""Folders of stand-in files, for tests of what is listed. Listing opens no picture."""

from can_flower.config import DataSettings
from can_flower.data import discovery


def plant(root, names):
    """Each file holds its own name, so that no two are the same."""
    for name in names.split() if isinstance(names, str) else names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)
    return root


def listing(root, split, **changes):
    data = DataSettings(**{"source": "folders", "test_share": 0} | changes)
    return discovery.find_split(root, split, data) or discovery.Listing()


def listed(root, split, **changes):
    """``class:path`` for each image, in order."""
    files = listing(root, split, **changes).files
    return " ".join(f"{name}:{path.relative_to(root)}" for (_, name), paths in files.items() for path in paths)


def told(root, **changes):
    """All that a run says of the folder."""
    both = [listing(root, split, **changes) for split in ("train", "test")]
    return [line.replace(f"{root}/", "") for each in both for line in each.notes + each.warnings]


def understood(root, **changes):
    return [
        line.replace(f"{root}/", "").replace(str(root), ".") for line in listing(root, "train", **changes).understood
    ]
