"""A site's account of what its images and persons have cost in privacy, over all tasks and runs."""

import hmac
import math
import secrets
from functools import cached_property
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from can_flower.data.class_names import key
from can_flower.data.marks import HASH
from can_flower.data.tasks import Cell
from can_flower.messages import Bundle
from can_flower.storage.files import BundleStore, write_atomically

SHARE = np.dtype([("person", HASH), ("share", "<f8")])
"""A person's keyed hash, and the weight of all their images in a release. They pay its cost times the square."""


class Release(BaseModel):
    """One noisy answer."""

    run: str
    stage: str
    reading: str
    """The settings that decide which class an image has, and what its hash is."""
    cells: list[Cell]
    """Those that were asked for, whether or not the site has any image of them."""
    cost: float
    variance: float = 0
    """Of the noise on the class sums that this site has added."""
    answer: str = ""
    sensitivity: float = math.sqrt(1.5)
    """That of the sums, in deviations of their noise. The default is for stored releases that do not say."""

    @property
    def classes(self) -> set[Cell]:
        """The cells, in a form that is the same for every spelling."""
        return {(domain, key(name)) for domain, name in self.cells}

    @property
    def sites(self) -> int:
        """The number of sites that share the noise of the stored answer."""
        return round(self.sensitivity**2 / self.cost / self.variance)


class Account:
    """For each request: the release, the hashes of the images and persons that entered it, and its answer."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.answers = folder, BundleStore(folder / "answers")

    @cached_property
    def releases(self) -> dict[str, Release]:
        return {path.stem: Release.model_validate_json(path.read_bytes()) for path in self.folder.glob("*.json")}

    def most_spent_on_a_class(self, planned: Release, exempt: list[str]) -> float:
        """It depends on past requests alone, so a refusal tells nothing of the images.

        The ``exempt`` stages of the same run do not count.
        """
        spent = dict.fromkeys(planned.classes, 0.0)
        for release in self.releases.values():
            alike = release.reading == planned.reading
            if not (alike and release.run == planned.run and release.stage in exempt):
                for cell in spent.keys() & release.classes if alike else spent:
                    spent[cell] += release.cost
        return max(spent.values(), default=0)

    def most_spent_on_an_image(self) -> float:
        """Return the highest cost that any image has paid so far."""
        most = 0.0
        for name, release in self.releases.items():
            most = max(most, self.spent_on_images(self.images_of(name), release.reading).max(initial=0))
        return most

    def spent_on_images(self, hashes: np.ndarray, reading: str) -> np.ndarray:
        """Under another reading an image cannot be known again, so such a release counts for every image."""
        spent = np.zeros(len(hashes))
        for name, release in self.releases.items():
            spent += release.cost * (np.isin(hashes, self.images_of(name)) | (release.reading != reading))
        return spent

    def images_of(self, name: str) -> np.ndarray:
        """Return the hashes of the images that entered a release."""
        return np.frombuffer((self.folder / f"{name}.hashes").read_bytes(), HASH)

    def note_images(self, name: str, hashes: np.ndarray) -> None:
        write_atomically(self.folder / f"{name}.hashes", hashes.tobytes())

    def hashes_of_persons(self, groups: np.ndarray) -> np.ndarray:
        """Hash each group under the account's own key, so that a list of ids finds nobody in a release's file."""
        path = self.folder / "secret/persons.key"
        if not path.exists():
            path.parent.mkdir(0o700, parents=True, exist_ok=True)
            write_atomically(path, secrets.token_bytes(32))
        secret = path.read_bytes()
        return np.array([hmac.digest(secret, group.to_bytes(8), "sha256") for group in groups.tolist()], HASH)

    def shares_in(self, name: str) -> dict[bytes, float]:
        """Return the share of each person in a release, by keyed hash. A site without groups notes none."""
        path = self.folder / f"{name}.persons"
        return dict(np.frombuffer(path.read_bytes(), SHARE).tolist()) if path.exists() else {}

    def note_persons(self, name: str, hashes: np.ndarray, shares: np.ndarray) -> None:
        write_atomically(self.folder / f"{name}.persons", np.rec.fromarrays([hashes, shares], SHARE).tobytes())

    def store(self, name: str, release: Release, answer: Bundle) -> None:
        """The last write charges the images, and nothing leaves before it."""
        release.answer = self.answers.put(answer)
        write_atomically(self.folder / f"{name}.json", release.model_dump_json().encode())
