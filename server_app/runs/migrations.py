"""What the runs of earlier releases lack or say differently, and how they are read today.

A field that was added since has a default in ``state``, and needs nothing here. Two older forms are read by the code
that owns them: a file without a checksum (``storage.files``), and a scatter that is a whole square (``head.gaussian``).
"""

from can_flower.data.tasks import registry
from server_app.runs.state import Change, Checkpoint, Manifest, Stage

TRAINED_ON_ALL_LOGITS = ("cache", "re-fed", "sr-fdil", "glfc", "fedcil")
"""Older runs of these methods say ``cross_entropy: new``, which had no effect and is now refused."""
BEFORE_GROUPS = {"group": "none", "separate_copies": False, "split_lists": False}


def with_logits_as_trained(manifest: Manifest) -> Manifest:
    """Return the manifest with the ``method.cross_entropy`` that each stage really used."""
    manifest = manifest.model_copy(deep=True)
    for stage in manifest.stages:
        method = stage.settings.method
        if method.get("name") in TRAINED_ON_ALL_LOGITS:
            stage.settings = stage.settings.model_copy(update={"method": method | {"cross_entropy": "all"}})
    return manifest


def with_splits_as_made(manifest: Manifest) -> Manifest:
    """Return the manifest with the settings under which each stage's pictures stay on the sides that they were on."""
    manifest = manifest.model_copy(deep=True)
    for stage in manifest.stages:
        if "separate_copies" not in stage.settings.data.model_fields_set:
            data = stage.settings.data.model_copy(update=BEFORE_GROUPS)
            stage.settings = stage.settings.model_copy(update={"data": data})
    return manifest


def padded_test_checksums(checkpoint: Checkpoint) -> list[list[int | None]]:
    """Return ``checkpoint.tested`` with an empty row for each finished task of release 0.1, which noted none."""
    return checkpoint.tested + [[] for _ in range(len(checkpoint.tested), checkpoint.task)]


def checksums_of_test_images(manifest: Manifest, checkpoint: Checkpoint) -> list[list[int | None]]:
    """Return ``checkpoint.tested``, with its empty rows filled in.

    A task of release 0.1 counts as scored on today's test images only if it is of the last stage.
    """
    rows = checkpoint.tested[: checkpoint.task]
    stages = [stage for stage in manifest.stages for _ in stage.tasks]
    for task, row in enumerate(rows):
        if not row:
            rows[task] = [*rows[-1]] if stages[task] is stages[len(rows) - 1] else [None] * (task + 1)
    return rows if len(rows) == len(checkpoint.accuracy) else []


def recorded_stages(stages: list[Stage]) -> list[str]:
    """Return the names by which the sites' accounts and older records know the stages. Release 0.1 gave none."""
    return [stage.name for stage in stages if stage.name]


def unrecorded_classes(stages: list[Stage]) -> list[str]:
    """Return the classes that were learnt in a stage without such a record."""
    return registry([task for stage in stages if not stage.name for task in stage.tasks])


def whole_history(manifest: Manifest, checkpoint: Checkpoint) -> list[Change]:
    """Return the run's history, after the stages and edits of earlier releases, which have no time and no counts."""
    dated = {change.stage for change in checkpoint.history} - {""}
    edits = checkpoint.values.get("records", {}).get("mends", [])
    dated_edits = sum(change.kind in ("rename", "merge", "drop", "withdraw") for change in checkpoint.history)
    edits = edits[: len(edits) - dated_edits]
    earlier, tasks = [], 0
    for stage in (stage for stage in manifest.stages if not stage.in_ledgers):
        kind, tasks = "extend" if tasks else "run", tasks + len(stage.tasks)
        if stage.name not in dated and 0 < tasks <= checkpoint.task:
            earlier.append(Change(time=None, kind=kind, added=None, accuracy=checkpoint.overall_accuracy[tasks - 1]))
        for edit in (edit for edit in edits if edit["after_task"] == tasks):
            about = [edit["site"]] if "site" in edit else edit["classes"]
            earlier.append(Change(time=None, kind=edit["change"], about=about))
    return [*earlier, *checkpoint.history]


def stages_without_ledgers(manifest: Manifest, checkpoint: Checkpoint) -> list[Stage]:
    """Return the stages of earlier releases whose images the model has, unless the ledgers have been rebuilt since."""
    if any(change.kind == "rebuild" for change in checkpoint.history):
        return []
    return [stage for stage in manifest.since_last_backbone if not stage.in_ledgers]
