"""Long lists, short enough for one line."""

from collections.abc import Sequence

SHOWN = 5


def some_of(items: Sequence[object]) -> str:
    more = f" and {len(items) - SHOWN:,} more" if len(items) > SHOWN else ""
    return ", ".join(map(str, items[:SHOWN])) + more
