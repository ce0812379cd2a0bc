"""What a long-lived process keeps between messages. Losing it costs time and changes no result."""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

Value = TypeVar("Value")

_slots: dict[Hashable, tuple[object, Any]] = {}


def keep(slot: Hashable, key: object, build: Callable[[], Value]) -> Value:
    """Return the slot's value, which is built anew if it was built for another key."""
    if slot not in _slots or _slots[slot][0] != key:
        _slots.pop(slot, None)
        _slots[slot] = (key, build())
    return _slots[slot][1]


def clear() -> None:
    _slots.clear()
