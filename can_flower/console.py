"""Messages and progress, on standard error."""

import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import UTC, datetime
from operator import length_hint
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

Item = TypeVar("Item")

SECONDS_BETWEEN_LINES = 20

# Without markup or emoji codes, a class named "[red]" or ":cat:" is printed as it is.
console = Console(stderr=True, markup=False, emoji=False, highlight=False)
_bars = Progress(
    *(TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()),
    console=console,
    transient=True,
    redirect_stdout=False,
    speed_estimate_period=3600,
)

ITEMS_SHOWN = 5

_is_log = False
_warnings = ContextVar[list[str]]("warnings")


def now() -> str:
    """Return the time as run files and logs have it: ISO 8601, in UTC."""
    return datetime.now(UTC).isoformat(timespec="seconds")


@contextmanager
def as_log() -> Iterator[None]:
    """Start each message with the time, in this process and those that it forks."""
    global _is_log
    _is_log = True
    try:
        yield
    finally:
        _is_log = False


def printable(text: str) -> str:
    """Spell out control characters, so that no name can steer the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def on_one_line(name: str) -> str:
    """Spell out control characters and line breaks."""
    return printable(name).replace("\n", r"\n")


def say(text: str, style: str | None = None) -> None:
    """Print a message on standard error."""
    console.print(printable(f"{now()} {text}" if _is_log else text), style=style, soft_wrap=True)


def warn(text: str) -> None:
    say(f"Warning: {text}", "yellow")
    _warnings.get([]).append(text)


@contextmanager
def noting_warnings() -> Iterator[list[str]]:
    """Yield a list that also gets this thread's warnings, for a user who is not at the terminal."""
    token = _warnings.set([])
    try:
        yield _warnings.get()
    finally:
        _warnings.reset(token)


def track(items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """Show progress and the time left: a bar on a terminal, an occasional line in a log. Loops may be nested."""
    total = length_hint(items) if total is None else total
    if console.is_terminal:
        yield from _with_bar(items, description, total)
        return
    started = last_line = time.monotonic()
    for done, item in enumerate(items, start=1):
        yield item
        if (now := time.monotonic()) - last_line > SECONDS_BETWEEN_LINES and done < total:
            last_line = now
            say(f"{description}: {done}/{total}, {(now - started) / done * (total - done):.0f} s left")


def _with_bar(items: Iterable[Item], description: str, total: int) -> Iterator[Item]:
    bar = _bars.add_task(description, total=total)
    _bars.start()
    try:
        for item in items:
            yield item
            _bars.advance(bar)
    finally:
        _bars.remove_task(bar)
        if not _bars.tasks:
            _bars.stop()


def some_of(items: Sequence[object]) -> str:
    """List the first few items on one line, and say how many more there are."""
    more = f" and {len(items) - ITEMS_SHOWN:,} more" if len(items) > ITEMS_SHOWN else ""
    return ", ".join(map(str, items[:ITEMS_SHOWN])) + more
