"""How much of each old task a site replays, and which images."""

import math
from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from itertools import chain, cycle, islice, zip_longest


def replay_budgets(weights: Sequence[float], *, buffer_size: int) -> list[int]:
    """Split the buffer among the old tasks in proportion to their weights (CAN, Eq. 8).

    Rounding is ours: the largest remainders get the slots left over, and the earlier task wins a tie.
    """
    total = sum(Fraction(weight) for weight in weights)
    exact = [buffer_size * Fraction(weight) / total for weight in weights]
    spare = buffer_size - sum(math.floor(budget) for budget in exact)
    rounded_up = sorted(range(len(exact)), key=lambda task: -(exact[task] % 1))[:spare]
    return [math.floor(budget) + (task in rounded_up) for task, budget in enumerate(exact)]


def take_turns(labels: Sequence[int], classes: Sequence[int]) -> list[int]:
    """Return the positions of these classes' images, one of each class in turn, so that any prefix is balanced."""
    positions = defaultdict(list)
    for position, label in enumerate(labels):
        positions[label].append(position)
    turns = zip_longest(*(positions[label] for label in classes))
    return [position for position in chain.from_iterable(turns) if position is not None]


def fill_buffer(queues: Sequence[Sequence[int]], budgets: Sequence[int]) -> list[int]:
    """Take each task's budget from the front of its queue, starting again if the queue is short."""
    return [item for queue, budget in zip(queues, budgets, strict=True) for item in islice(cycle(queue), budget)]
