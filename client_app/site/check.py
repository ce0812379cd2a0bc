"""What a site's folder holds and what is wrong with it."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from can_flower.config import DataSettings
from can_flower.console import track
from can_flower.data import discovery, duplicates
from can_flower.data.pictures import UnreadableError, decode, unused_bits
from can_flower.data.tasks import Cell, merge_names, path_of
from can_flower.errors import InputError


def check_folder(root: Path, *, domains: bool = False) -> Iterator[str]:
    """Lines that describe the folder. What would stop a run raises ``InputError`` after them."""
    data = DataSettings(source="folders", domains=domains)
    splits = {split: discovery.find_split(root, split, data) for split in ("train", "test")}
    if not any(listing and (listing.files or listing.notes) for listing in splits.values()):
        raise InputError(f"{root} has no train/ folder with images. {discovery.ADVICE} For domains, add --domains.")
    counts = {split: Counter[Cell]() for split in splits}
    notes: list[str] = []
    faults: list[str] = []
    warnings: list[str] = []
    peaks = []
    for split, found in splits.items():
        listing = found or discovery.Listing()
        files = listing.files
        notes += listing.notes
        warnings += listing.warnings + duplicates.under_two_classes(files, every=True)
        warnings += duplicates.in_both_splits(files, listing.training, every=True)
        for cell, path in track([(key, each) for key in files for each in files[key]], f"Reading {split}"):
            try:
                peaks.append(decode(path, 8)[1])
                counts[split][cell] += 1
            except InputError as error:
                (notes if isinstance(error, UnreadableError) else faults).append(str(error))

    train, test = counts["train"], counts["test"]
    cells = {cell: path_of(cell) for cell in sorted(train | test)}
    yield f"{'train':>8} {'test':>8}  class"
    yield from (f"{train[cell]:8} {test[cell]:8}  {text}" for cell, text in cells.items())
    spread = f" and {len({domain for domain, _ in cells})} domains" if domains else ""
    yield f"{train.total():8} {test.total():8}  in {len({name for _, name in cells})} classes{spread}"
    yield from (f"Skipped {note}" for note in notes)
    if notes:
        yield f"{len(notes)} skipped in all."
    yield from [*warnings, *unused_bits(peaks)]
    if not splits["train"]:
        yield "There is no train/ folder: this can serve a deployment's server, but not a site."
    elif not train:
        faults.append(f"{root} has no readable image in a class's folder to train on.")
    if not test:
        yield "There are no test images. A deployed site needs none."
    elif train:
        yield from (f"No test images of {cells[cell]}" for cell in train if cell not in test)
        yield from (f"No training images of {cells[cell]}" for cell in test if cell not in train)
    merge_names({split: [name for _, name in counts[split]] for split in counts})
    if faults:
        raise InputError("\n".join(faults))
