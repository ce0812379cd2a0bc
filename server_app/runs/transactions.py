"""A change to several files of a run, which a kill leaves either made or not made.

The whole new run is built from hard links in ``.staged``, which is then renamed to ``.change``. The change counts
from the moment that the run has its model, so a reader of the model alone needs to know nothing of this.
From then on ``.change`` is the run, until every other file has been put in place too.
"""

import os
import shlex
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from can_flower.storage.edition import MODEL_FILE
from can_flower.storage.files import partial_of, sync_folder, write_atomically
from can_flower.storage.ledger import LEDGER
from server_app.runs.state import CHECKPOINT, MANIFEST

RESULTS, REPORT, LOG = "results.json", "report.html", "rounds.jsonl"
PARTS = (MODEL_FILE, MANIFEST, CHECKPOINT, RESULTS, REPORT, LOG, "tasks", "objects", "sites", LEDGER, "tensorboard")
"""All that a run stores. A change leaves any other file in its directory alone."""
UNDO, STAGED, CHANGE = "undo", ".staged", ".change"
NAMED_BY_HASH = ("objects", "states", "revisions", "totals")
"""The folders in which a file's name is its SHA-256."""


def files_of(root: Path, parts: Sequence[str] = PARTS) -> list[str]:
    """List the files of these parts, relative to ``root``. Hidden ones, which a kill may leave, are left out."""
    paths = (path for part in parts for path in (root / part, *sorted((root / part).rglob("*"))))
    return [path.relative_to(root).as_posix() for path in paths if path.is_file() and not path.name.startswith(".")]


def current(path: Path) -> Path:
    """Return the folder that holds the whole run just now: ``.change`` if that counts, or else the run's own."""
    if not (path / CHANGE).is_dir():
        return path
    new, placed = path / CHANGE / MODEL_FILE, path / MODEL_FILE
    counts = not new.exists() or (placed.exists() and placed.read_bytes() == new.read_bytes())
    return path / CHANGE if counts else path


@contextmanager
def changing(path: Path, *, start: Path | None = None, earlier: Path | None = None) -> Iterator[Path]:
    """Yield a copy of the run, or of ``start``, which takes the run's place when the block ends.

    ``earlier`` is the run that ``undo`` is then to bring back, if any.
    The caller holds the lock. It may replace and delete the copy's files, and must never write into one.
    """
    staged = path / STAGED
    try:
        _mirror(start or path, staged)
        if earlier:
            _mirror(earlier, staged / UNDO)
        yield staged
        _sync_folders(staged)
        staged.rename(path / CHANGE)
        sync_folder(path)
        if (path / CHANGE / MODEL_FILE).exists():
            _place(path / CHANGE / MODEL_FILE, path / MODEL_FILE)
    finally:
        settle(path)


def settle(path: Path) -> None:
    """Finish a change that counts, and clear away one that does not. The caller holds the lock."""
    if (source := current(path)) == path:
        _clear(path)
        return
    try:
        _mirror(source, path, (*PARTS, UNDO))
        _sync_folders(path)
        _clear(path)
    except OSError as error:
        advice = f"The change is made, but not tidied up. This does that: can-flower verify {shlex.quote(str(path))}"
        raise OSError(f"{error}\n{advice}") from None


def forget_undo(path: Path) -> None:
    """Delete the run that ``undo`` would bring back. It goes by one rename, since a part of it would pass for a run."""
    if (path / UNDO).exists():
        _clear(path)
        (path / UNDO).rename(path / STAGED)
        sync_folder(path)
        _clear(path)


def _clear(path: Path) -> None:
    """Remove what a change has left. ``.change`` goes by one rename, since a part of it would pass for the run."""
    if (path / CHANGE).exists():
        partial_of(path / MODEL_FILE).unlink(missing_ok=True)
        (path / CHANGE).rename(path / STAGED)
        sync_folder(path)
    if (path / STAGED).exists():
        shutil.rmtree(path / STAGED)


def _mirror(source: Path, target: Path, parts: Sequence[str] = PARTS) -> None:
    """Make these parts of ``target`` hold the files of ``source`` and no others."""
    wanted = {target / name: source / name for name in files_of(source, parts)}
    for place, file in wanted.items():
        _place(file, place)
    for part in (target / part for part in parts):
        for each in (*sorted(part.rglob("*"), reverse=True), part, partial_of(part)):
            if each.is_file() and each not in wanted:
                each.unlink()
            elif each.is_dir() and not each.is_symlink() and not any(each.iterdir()):
                each.rmdir()


def _place(file: Path, target: Path) -> None:
    """Put the file at ``target`` by a hard link. The log is copied, since it alone is written in place."""
    if target.exists() and target.samefile(file) and not target.is_symlink():
        return
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = partial_of(target)
    partial.unlink(missing_ok=True)
    if file.name != LOG and _linked(file, partial):
        partial.replace(target)
    else:
        write_atomically(target, file.read_bytes())


def _linked(file: Path, link: Path) -> bool:
    try:
        os.link(file.resolve(), link)
    except OSError:  # Some file systems have no hard links.
        return False
    return True


def _sync_folders(root: Path) -> None:
    for folder in {root / parent for name in files_of(root, (*PARTS, UNDO)) for parent in Path(name).parents}:
        sync_folder(folder)
