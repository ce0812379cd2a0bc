"""Entering in a site's ledger what an answer teaches the run."""

import numpy as np

from can_flower.data.images import ImageSet
from can_flower.data.marks import NUMBER, places_in
from can_flower.head import gaussian
from can_flower.head.gaussian import MomentSums
from can_flower.methods.table import method_of
from can_flower.storage.ledger import Batch, Ledger, State
from can_flower.training.transfers import on_host
from client_app.guard.account import Account
from client_app.site.context import Site


def record_taught(site: Site) -> None:
    """Enter the task's images after a round of training, or those of a noisy answer. A task is entered once."""
    images, task = site.images, site.task
    if not site.release and site.settings.method.get("head") == "gaussian":
        return  # An image is learnt when it enters that head.
    if any(each.task == task.index for each in site.ledgers.own.header.batches):
        return
    rows = images.training_rows(task)
    if site.release:
        summed = Account(site.account).images_of(site.release).view(NUMBER)
        rows = rows[np.isin(images.marks["picture"][rows], summed)]
    ledger = site.ledgers.own.with_batch(Batch(task=task.index), images.entries(rows, task))
    store(site, _with_held_out(site, ledger))


def record_summed(site: Site, batch: Batch, returned: np.ndarray, sums: MomentSums) -> None:
    """Enter the site's ``summed_images``, and these rows of pictures that were taken out and have ``returned``."""
    images, task, ledger = site.images, site.task, site.ledgers.own
    again = images.entries(returned, task)
    again["since"] = 0
    entries = np.concatenate([images.entries(_rows_of(site, site.summed_images), task), again])
    is_back = (ledger.entries["state"] == State.TAKEN_OUT) & np.isin(ledger.entries["picture"], again["picture"])
    ledger = _with_held_out(site, ledger.without(is_back).with_batch(batch, entries))
    store(site, ledger, gaussian.by_label(on_host(sums), task.classes, len(task.names)))


def store(site: Site, ledger: Ledger, change: MomentSums | None = None, *, rebuilt: bool = False) -> None:
    """Write a revision, with this change to the site's total, and name it in the receipt."""
    ledgers, images = site.ledgers, site.images
    if ledgers.is_lost and not rebuilt:
        site.receipt.note = site.receipt.note or "its ledger is lost, so it must be rebuilt before the next extend"
        return
    header = ledger.header.model_copy(update={"reading": images.dataset.reading})
    if change and not method_of(site.settings).round:
        header.total = ledgers.store.put_total(gaussian.added(own_total(site, ledger), change), site.name)
    site.receipt.ledger = ledgers.write(Ledger(header, _with_present_files(ledger.entries, images.marks)))


def own_total(site: Site, ledger: Ledger) -> MomentSums | None:
    """Return the sums of all that the site has in the head, with merged classes added up."""
    if not (total := site.ledgers.store.total_of(ledger)):
        return None
    labels = site.images.present_labels(np.arange(len(total["counts"])))
    return gaussian.by_label(total, labels.tolist(), max(len(labels), len(site.task.names)))


def _rows_of(site: Site, part: ImageSet) -> np.ndarray:
    """Return the dataset's rows of a part of the task's images. On a GPU an image set has rows of its own."""
    places = places_in(part.rows.cpu().numpy(), site.training_images.rows.cpu().numpy())
    return site.images.training_rows(site.task)[places]


def _with_held_out(site: Site, ledger: Ledger) -> Ledger:
    """Add the task's held-out images to the last batch, so that they stay on their side."""
    entries = site.images.entries(site.images.newly_held_out(site.task), site.task)
    entries["state"], entries["batch"] = State.HELD_OUT, len(ledger.header.batches) - 1
    new = entries[~np.isin(entries["picture"], ledger.entries["picture"])]
    return Ledger(ledger.header, np.concatenate([ledger.entries, new]))


def _with_present_files(entries: np.ndarray, marks: np.ndarray) -> np.ndarray:
    """Point each entry whose file is gone to one that has its picture now, which then need not be decoded again."""
    entries, places = entries.copy(), places_in(entries["picture"], marks["picture"])
    moved = (places >= 0) & ((entries["file"] == 0) | ~np.isin(entries["file"], marks["file"]))
    for name in ("checksum", "file"):
        entries[name][moved] = marks[name][places[moved]]
    return entries
