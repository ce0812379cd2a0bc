"""What a site's operator has asked the next ``extend`` to do: erase pictures, leave, or rebuild a ledger.

Only commands at the site write these, so no message can make it do any of them. Importing this does not import torch.
"""

import json
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, RootModel

from can_flower.storage.files import write_atomically, write_json

INSTRUCTIONS = "instructions"
"""Their folder: in a deployed site's state folder, or in a simulated run's directory."""


class Erased(BaseModel):
    """A picture that no run may learn again."""

    size: int
    digest: str
    """The size and the SHA-256 of its file, by which it is known at any ``data.image_size``."""
    pictures: dict[str, int]
    """The hash of its pixels, for each ``reading_of`` that the site's runs have."""


def reading_of(image_size: int, bits: int | None) -> str:
    """Name the settings on which a picture's hash depends."""
    return f"{image_size}/{bits}"


class Instructions:
    """The instructions in a folder. Those that concern one run are in a subfolder with its id."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._erased, self._declared = folder / "erased.json", folder / "declared.json"
        self._away, self._left = folder / "away", folder / "left"

    def erased(self) -> list[Erased]:
        if not self._erased.exists():
            return []
        return RootModel[list[Erased]].model_validate_json(self._erased.read_bytes()).root

    def erase(self, pictures: Iterable[Erased]) -> None:
        every = {each.digest: each for each in self.erased()}
        for each in pictures:
            hashes = every.get(each.digest, each).pictures | each.pictures
            every[each.digest] = each.model_copy(update={"pictures": hashes})
        write_json(self._erased, [each.model_dump() for each in every.values()])

    def spare(self, digests: Collection[str]) -> None:
        """Take back the erasure of the files with these hashes. A run that has followed it will learn them anew."""
        every = self.erased()
        write_json(self._erased, [each.model_dump() for each in every if each.digest not in digests])
        for picture in (picture for each in every if each.digest in digests for picture in each.pictures.values()):
            for copy in self.folder.glob(f"*/{picture}.pixels"):
                copy.unlink()

    def copy_of(self, run: str, picture: int) -> Path:
        """Return where an erased picture's pixels are kept until this run has subtracted it."""
        return self.folder / run / f"{picture}.pixels"

    def copies(self, run: str) -> dict[int, Path]:
        return {int(path.stem): path for path in (self.folder / run).glob("[!.]*.pixels")}

    @property
    def is_away(self) -> bool:
        """Whether the site offers no picture to any run, because it is leaving or has left."""
        return self._away.exists()

    def is_leaving(self, run: str) -> bool:
        """Whether this run has yet to take the site's pictures out."""
        return (self.folder / run / "leaving").exists()

    def leave(self, runs: Iterable[str]) -> None:
        self._left.unlink(missing_ok=True)
        for mark in (self._away, *(self.folder / run / "leaving" for run in runs)):
            write_atomically(mark, b"")
        if not any(self.folder.glob("*/leaving")):
            write_atomically(self._left, b"")

    def come_back(self) -> bool:
        """Offer pictures again if a run has taken them out since the site asked to leave, and return whether so."""
        has_left = self._left.exists()
        for mark in (self._away, self._left) if has_left else ():
            mark.unlink(missing_ok=True)
        return has_left

    def declared(self) -> list[str] | None:
        """Return the files that the operator has declared as learnt, or ``None`` if there is no declaration."""
        return json.loads(self._declared.read_bytes()) if self._declared.exists() else None

    def declare(self, files: Iterable[Path]) -> None:
        write_atomically(self._declared, json.dumps(list(map(str, files))).encode())

    def settle(self, run: str, learnt: Collection[int], *, has_total: bool) -> int:
        """Delete what a run no longer needs, given what its ledgers still have. Return how many copies went."""
        self._declared.unlink(missing_ok=True)
        spent = [path for picture, path in self.copies(run).items() if picture not in learnt]
        for path in spent:
            path.unlink()
        if self.is_leaving(run) and not has_total:
            write_atomically(self._left, b"")
            (self.folder / run / "leaving").unlink()
        for folder in (self.folder / run, self.folder):
            with suppress(OSError):
                folder.rmdir()
        return len(spent)
