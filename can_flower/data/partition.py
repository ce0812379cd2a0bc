"""Partitioning a task's images among simulated sites, by the protocol of TARGET and LANDER."""

import numpy as np

ATTEMPTS = 20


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
