"""The failures that reach a user as one short message, with no traceback."""

import difflib
import re
from collections.abc import Iterable
from pathlib import Path

OUT_OF_MEMORY = re.compile("out of memory|MemoryError|ALLOC_FAILED|allocate memory|lack of memory")
"""Matches how CUDA, torch, Python, Ray, cuBLAS, cuDNN and this package word a lack of memory."""
UPGRADE_STEP = 'Exchanges are declared now. "Declare your exchanges" in CHANGELOG.md has the steps.'


class InputError(Exception):
    """A file, setting or argument is wrong."""

    EXIT_CODE = 2


class ChoiceError(InputError):
    """The data can be read in more than one way, and a setting must choose."""


class SitesError(InputError):
    """A folder holds a folder for each site, where classes were expected."""

    def __init__(self, message: str, home: Path) -> None:
        super().__init__(message)
        self.home = home


class UnsupportedError(InputError):
    """The method cannot serve the scenario that the settings describe."""


class RefusalError(InputError):
    """A site will not do what a message asks. The server gets the text, so it must hold nothing of the images."""

    @classmethod
    def by_policy(cls, rule: str, cause: str) -> "RefusalError":
        return cls(f"refused by its policy's rule `{rule}`: {cause}.")


class LayoutError(ValueError):
    """An answer is not as its exchange declares."""


class NotFiniteError(LayoutError):
    """An answer holds NaN or infinity."""


class FederationError(Exception):
    """The run cannot go on, and its last checkpoint stands. Commands exit with 1."""


class ResumableError(FederationError):
    """A failed run, with the command that resumes it. ``postscript`` follows that command as it is."""

    def __init__(self, cause: str, command: str, postscript: str = "") -> None:
        super().__init__(cause, command, postscript)
        self.cause, self.command, self.postscript = cause, command, postscript

    def __str__(self) -> str:
        return f"{self.cause}\nTo go on from the last checkpoint: {self.command}{self.postscript}"


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that names the choice nearest to a mistyped word, after a space."""
    nearest = difflib.get_close_matches(word, list(choices), n=1, cutoff=0)
    return f" The nearest is {nearest[0]!r}." if nearest else ""
