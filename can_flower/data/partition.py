"""Each simulated site's images: a partition of one source, as in TARGET and LANDER, or a folder of its own."""

import numpy as np

from can_flower.config import DataSettings, FederationSettings, normal_name
from can_flower.data.files import subfolders
from can_flower.errors import InputError

ATTEMPTS = 20

LONGEST_SITE_NAME = 100


def partition(labels: np.ndarray, sites: int, dirichlet: float | None, seed: int) -> list[np.ndarray]:
    """Return each site's indices into ``labels``, with Dirichlet label skew, or for ``None`` equal and at random.

    The protocol draws again until no site is empty. That may never happen, so
    after ``ATTEMPTS`` draws the last one stands, and empty sites sit the task out.
    """
    random = np.random.RandomState(seed)
    if dirichlet is None:
        return np.array_split(random.permutation(len(labels)), sites)
    for _ in range(ATTEMPTS if sites <= len(labels) else 1):
        partitions = _draw(labels, sites, dirichlet, random)
        if all(partitions):
            break
    return [np.array(own, dtype=np.int64) for own in partitions]


def with_small_classes_whole(parts: list[np.ndarray], labels: np.ndarray, fewest: int) -> list[np.ndarray]:
    """Return the sites' rows, with each class that has fewer than ``fewest`` at the site that has most of it."""
    classes = int(labels.max(initial=0)) + 1
    counts = np.stack([np.bincount(labels[part], minlength=classes) for part in parts])
    is_small, holders = counts.sum(0) < fewest, counts.argmax(0)
    small = np.concatenate([part[is_small[labels[part]]] for part in parts])
    kept = (part[~is_small[labels[part]]] for part in parts)
    return [np.concatenate([own, small[holders[labels[small]] == site]]) for site, own in enumerate(kept)]


def sites_of_groups(groups: np.ndarray, labels: np.ndarray, federation: FederationSettings) -> np.ndarray:
    """Return each image's site, in a partition of whole groups. Each counts under the class of its first image."""
    _, firsts, members = np.unique(groups, return_index=True, return_inverse=True)
    sites = np.empty(len(firsts), dtype=np.int64)
    parts = partition(labels[firsts], federation.sites, federation.dirichlet, federation.partition_seed)
    for site, part in enumerate(parts):
        sites[part] = site
    return sites[members]


def site_folders(data: DataSettings) -> dict[str, DataSettings]:
    """Return the data settings of each simulated site that has a folder under ``data.path``, in order of name."""
    if not (data.path and data.path.is_dir()):
        raise InputError(f"data.site_folders needs data.path to be a folder of sites, and {data.path} is not one.")
    sites = {}
    for path in subfolders(data.path):
        name = normal_name(path.name)
        if name.lower() in ("train", "test"):
            raise InputError(f"{data.path} has {name}/ at its top, but data.site_folders wants <site>/train/<class>/.")
        if name in sites or len(name) > LONGEST_SITE_NAME or not name.isprintable():
            raise InputError(f"A site needs a name of its own, of up to {LONGEST_SITE_NAME} characters. Rename {path}.")
        sites[name] = data.model_copy(update={"path": path, "site_folders": False})
    if not sites:
        raise InputError(f"{data.path} has no folders. data.site_folders wants <site>/train/<class>/.")
    return dict(sorted(sites.items()))


def _draw(labels: np.ndarray, sites: int, dirichlet: float, random: np.random.RandomState) -> list[list[int]]:
    partitions: list[list[int]] = [[] for _ in range(sites)]
    for label in np.unique(labels):
        indices = np.flatnonzero(labels == label)
        random.shuffle(indices)
        has_room = np.array([len(own) < len(labels) / sites for own in partitions])
        proportions = random.dirichlet(np.full(sites, dirichlet)) * has_room
        if not proportions.sum() > 0:  # A tiny parameter underflows; in the limit one site takes the class.
            proportions = 1.0 * (np.arange(sites) == random.choice(np.flatnonzero(has_room)))
        cuts = (np.cumsum(proportions / proportions.sum()) * len(indices)).astype(int)[:-1]
        for own, part in zip(partitions, np.split(indices, cuts), strict=True):
            own.extend(part.tolist())
    return partitions
