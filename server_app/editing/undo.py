"""``undo``: the run as it was before its last ``extend`` or mend."""

from pathlib import Path

from can_flower.console import say, warn
from can_flower.errors import InputError
from server_app.runs.directory import RunDirectory, held
from server_app.runs.transactions import UNDO, changing, files_of


def undo(path: Path) -> None:
    """It reads nothing of the run as it is, so it also gets out of one whose last change has been damaged."""
    with held(path):
        if not (path / UNDO).is_dir():
            raise InputError(
                f"There is nothing to undo in {path}. Only the last extend, rename, merge or drop is kept, "
                "and nothing from before a withdraw or from an earlier release."
            )
        earlier = RunDirectory.open(path / UNDO)
        earlier.check_model()
        for digest in filter(None, (earlier.checkpoint.model, *earlier.checkpoint.bundles.values())):
            earlier.bundle(digest)
        deployed = earlier.checkpoint.site_states and not files_of(earlier.path, ["sites"])
        with changing(path, start=earlier.path):
            pass
        RunDirectory.open(path).clear_cache()
    tasks, classes = earlier.checkpoint.task, len(earlier.classes)
    say(f"The run is as it was before its last change. Tasks: {tasks}. Classes: {classes}.")
    if deployed:
        warn(
            "Deployed sites keep only their latest state, such as a cache, and undo cannot restore it. "
            "A site that has trained since will say so at the next extend, and go on without."
        )
