"""Files and folders that are made once, and kept for later comparisons."""

import shutil
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock


def cached(path: Path, make: Callable[[Path], object]) -> Path:
    """Make a file or folder unless it is there. It takes its name only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{path}.lock"):
        if not path.exists():
            partial = Path(f"{path}.partial")
            shutil.rmtree(partial, ignore_errors=True)
            make(partial)
            partial.rename(path)
    return path
