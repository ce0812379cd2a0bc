"""Messages and progress, on standard error."""

import re
import time
from collections.abc import Iterator, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

Item = TypeVar("Item")

SECONDS_BETWEEN_LINES = 20

# Without markup or emoji codes, a class named "[red]" or ":cat:" is printed as it is.
console = Console(stderr=True, markup=False, emoji=False, highlight=False)


def printable(text: str) -> str:
    """Spell out control characters, so that no name can steer the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def say(text: str, style: str | None = None) -> None:
    console.print(printable(text), style=style, soft_wrap=True)


def warn(text: str) -> None:
    say(f"Warning: {text}", "yellow")


def track(items: Sequence[Item], description: str) -> Iterator[Item]:
    """Show progress and the time left: a bar on a terminal, an occasional line in a log."""
    if console.is_terminal:
        columns = TextColumn(description), BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
        with Progress(*columns, console=console, transient=True, redirect_stdout=False) as progress:
            yield from progress.track(items)
        return
    started = last_line = time.monotonic()
    for done, item in enumerate(items, start=1):
        yield item
        if (now := time.monotonic()) - last_line > SECONDS_BETWEEN_LINES and done < len(items):
            last_line = now
            say(f"{description}: {done}/{len(items)}, {(now - started) / done * (len(items) - done):.0f} s left")
