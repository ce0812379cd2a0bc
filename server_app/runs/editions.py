"""The ``Edition`` of the model in a folder, whether that is a run, a site's kit or neither. It imports no torch."""

from datetime import UTC, datetime
from pathlib import Path

from can_flower.data.tasks import registry
from can_flower.hosting.delivery import Offer
from can_flower.hosting.kit import OFFER, SETTINGS, Kit
from can_flower.messages import MERGED
from can_flower.storage.edition import MODEL_FILE, Edition
from server_app.runs.migrations import with_splits_as_made
from server_app.runs.state import CHECKPOINT, MANIFEST, Checkpoint, Manifest, read_document


def edition_in(folder: Path) -> Edition:
    """Return the edition of a folder's model. A model that stands alone has only the time of its file."""
    if (folder / SETTINGS).exists() and (folder / OFFER).exists():
        return Offer.taken_by(Kit.open(folder, server=False)).edition
    alone = Edition(time=_written(folder / MODEL_FILE))
    if not (folder / MANIFEST).exists():
        return alone
    manifest = with_splits_as_made(read_document(folder / MANIFEST, Manifest))
    checkpoint = read_document(folder / CHECKPOINT, Checkpoint) if (folder / CHECKPOINT).exists() else Checkpoint()
    labels = registry(manifest.tasks)
    for merged, heir in reversed(checkpoint.values.get(MERGED, [])):
        labels[merged] = labels[heir]
    return Edition(
        time=next((each.time for each in reversed(checkpoint.history) if each.time), alone.time),
        run=manifest.run,
        data=manifest.settings.data,
        aliases=manifest.aliases,
        labels=labels,
        ledgers=sorted(checkpoint.ledgers.values()),
    )


def _written(path: Path) -> str:
    return datetime.fromtimestamp(path.stat().st_mtime, UTC).isoformat(timespec="seconds")
