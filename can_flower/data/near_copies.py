"""Near copies: a picture saved again, resized, brightened or mirrored, or another shot of the same moment.

Two pictures of one class are near copies if their thumbnails are far closer to each other than to the next pictures of
that class. So a class whose pictures are all alike, as chest X-rays are, has none. Distances are exact integers, so
a site and the evaluator find the same pairs with any number of threads.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

SIDE = 8
"""Of a thumbnail."""
LENGTH = 1024
"""Of a thumbnail as a vector. Its square is within the integers that float32 holds."""
BLUR = 400
"""A squared distance that rounding alone can give."""
MOST_COPIES, BEYOND = 48, 2
"""A picture's nearest few are compared with the one that lies ``BEYOND`` places further off."""
PLAIN, LIKELY, POSSIBLE = 0.04, 0.2, 0.5
"""Ratios of those two squared distances."""
SHOTS = 1 / 3
"""Where this share of the pictures have a likely copy, the data come in shots, and a possible copy counts too."""
BLOCK, CUTS = 512, 4
"""A larger class is cut into blocks of similar pictures, in so many ways, and each block is searched alone."""


def leaders(thumbnails: np.ndarray, classes: Sequence[np.ndarray]) -> np.ndarray:
    """Return for each picture the first of its set of near copies, or itself. ``classes`` has each class's rows."""
    pairs, ratios = _pairs(thumbnails, classes)
    return _firsts(_counting(pairs, ratios, sum(map(len, classes))), len(thumbnails))


def originals(thumbnails: np.ndarray, classes: Iterable[np.ndarray], tests: int) -> dict[int, int]:
    """Map those of the first ``tests`` pictures that are near copies of a later picture to that one."""
    pairs, ratios = _pairs(thumbnails, classes)
    pairs = np.sort(pairs, axis=1)
    across = (pairs[:, 0] < tests) & (pairs[:, 1] >= tests)
    return dict(_counting(pairs[across], ratios[across], tests).tolist())


def kept_together(copies: int, pictures: int) -> str:
    """Say how many pictures a seeded split has kept with their near copies."""
    found = f"{copies:,} of {pictures:,} pictures without a group are near copies of others"
    return f"{found}. Each set stays on one side of the split, so no near copy of a training picture is scored."


def _firsts(pairs: np.ndarray, count: int) -> np.ndarray:
    """Return for each of so many pictures the first one that these pairs link it to."""
    if not len(pairs):
        return np.arange(count)
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(len(pairs)), (pairs[:, 0], pairs[:, 1])), shape=(count, count))
    _, sets = csgraph.connected_components(graph, directed=False)
    return np.unique(sets, return_index=True)[1][sets]


def _counting(pairs: np.ndarray, ratios: np.ndarray, pictures: int) -> np.ndarray:
    """Return the pairs that count as near copies. Their first members are among so many pictures."""
    in_shots = len(np.unique(pairs[ratios < LIKELY, 0])) >= SHOTS * pictures
    return pairs[ratios < (POSSIBLE if in_shots else PLAIN)]


def _pairs(thumbnails: np.ndarray, classes: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the pairs of rows that are possible copies, and each pair's ratio."""
    pairs, ratios = [np.empty((0, 2), np.int64)], [np.empty(0)]
    for rows in classes:
        rows = rows[np.ptp(thumbnails[rows], axis=(1, 2, 3)) > 0]
        vectors = _vectors(thumbnails[rows])
        for block in _blocks(vectors):
            found, ratio = _search(vectors[block])
            firsts = _firsts(found, len(block))
            is_set = 2 * np.bincount(firsts)[firsts[found[:, 0]]] <= len(block)  # Or a chain through the whole class.
            pairs.append(rows[block][found[is_set]])
            ratios.append(ratio[is_set])
    return np.concatenate(pairs), np.concatenate(ratios)


def _vectors(thumbnails: np.ndarray) -> np.ndarray:
    """Take each thumbnail's brightness and contrast away."""
    centred = thumbnails - thumbnails.mean((1, 2, 3), keepdims=True)
    return (LENGTH * centred / np.sqrt(np.square(centred).sum((1, 2, 3), keepdims=True))).round().astype(np.float32)


def _blocks(vectors: np.ndarray) -> Iterator[np.ndarray]:
    """Halve the pictures along the line between two of them, again and again. A mirror image falls on the same side."""
    random = np.random.RandomState(0)
    even = (vectors + vectors[:, :, ::-1]).reshape(len(vectors), 3 * SIDE**2).astype(np.float64)
    pending = [np.arange(len(vectors))] * (CUTS if len(vectors) > BLOCK else 1)
    while pending:
        rows = pending.pop()
        if len(rows) > BLOCK:
            one, other = even[rows[random.randint(len(rows), size=2)]]
            pending += np.array_split(rows[np.argsort(even[rows] @ (one - other), kind="stable")], 2)
        elif len(rows) >= 4:
            yield rows


def _search(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Compare all pictures of a block. At most a quarter of them can be copies of one."""
    count = len(vectors)
    plain, mirrored = vectors.reshape(count, -1), vectors[:, :, ::-1].reshape(count, -1)
    squares = np.square(plain).sum(1)
    distances = squares + squares[:, None] - 2 * np.maximum(plain @ plain.T, plain @ mirrored.T) + BLUR
    np.fill_diagonal(distances, np.inf)
    ordered = np.sort(distances, axis=1)
    ranks = np.arange(min(MOST_COPIES, count // 4))
    gaps = ordered[:, ranks] / ordered[:, np.minimum(ranks + BEYOND, count * 2 // 3)]
    ratios = np.minimum.accumulate(gaps[:, ::-1], axis=1)[:, ::-1]  # What is nearer than a copy is one too.
    near = np.flatnonzero(ratios[:, 0] < POSSIBLE)
    by_pair = np.ones((count, count), np.float32)
    by_pair[near[:, None], np.argsort(distances[near], axis=1, kind="stable")[:, ranks]] = ratios[near]
    mutual = np.maximum(by_pair, by_pair.T)
    return np.argwhere(mutual < POSSIBLE), mutual[mutual < POSSIBLE]
