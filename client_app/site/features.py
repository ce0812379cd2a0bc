"""The features of a site's images of a task, kept on disk where several answers need them."""

import hashlib
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from can_flower.console import track
from can_flower.data.images import ImageSet
from can_flower.data.marks import places_in
from can_flower.messages import Bundle
from can_flower.models.descriptor import DescriptorOptions
from can_flower.privacy.noise import bounded
from can_flower.storage.files import partial_of
from can_flower.training.loop import outputs
from can_flower.training.transfers import move
from client_app.learners.base import frozen_model
from client_app.site.context import Site

IMAGES_AT_ONCE = 1024
"""Enough that a wide second moment takes its time in arithmetic, and not in passes over memory."""
PIXELS_AT_ONCE = 2**20

Extractor = Callable[[ImageSet], Tensor]
"""Gives a row of features for each image."""


class Features:
    """One network's features of the task's images. ``slot`` tells it from another network of the same request."""

    def __init__(self, site: Site, weights: Bundle, descriptor: DescriptorOptions, slot: str = "features") -> None:
        self.site = site
        self.network = frozen_model(slot, weights, site.settings, site.compute, descriptor)
        self.width = self.network.width
        images = site.envelope.model_dump_json(include={"session", "stage", "history", "domains", "split", "settings"})
        key = hashlib.sha256(f"{images}{weights.digest}{descriptor.model_dump_json()}".encode())
        key.update(site.training_images.rows.cpu().numpy().tobytes())
        self._path = site.received.directory / slot / f"{key.hexdigest()}.npy"

    def extractor(self, *, keep: bool) -> Extractor:
        """Return the function that gives any of those images' features. With ``keep`` the network runs only once."""
        if keep and len(self.site.training_images) and not self._path.exists():
            self._store()
        return self._look_up if self._path.exists() else partial(outputs, self.network.backbone)

    @torch.no_grad()
    def bounded_extractor(self) -> Extractor:
        """Return the function that gives features for noisy sums. A network that fails does so now, on a blank."""
        side = self.site.settings.data.image_size
        self.network.backbone(torch.zeros(1, 3, side, side, device=self.site.compute.device))
        return self._bounded

    def _bounded(self, images: ImageSet) -> Tensor:
        """Each image goes alone: a batch changes the last bits of its features, which a network could magnify."""
        singles = (image.clone() for batch in images.in_order() for image in batch.images.split(1))
        return bounded(torch.cat([self.network.backbone(image).clone() for image in singles]))

    @torch.no_grad()
    def _store(self) -> None:
        images = self.site.training_images
        self._path.parent.mkdir(parents=True, exist_ok=True)
        for earlier in self._path.parent.iterdir():
            earlier.unlink()
        with partial_of(self._path).open("wb") as file:
            header = {"descr": "<f4", "fortran_order": False, "shape": (len(images), self.width)}
            np.lib.format.write_array_header_1_0(file, header)
            for part in parts_of(images):
                file.write(outputs(self.network.backbone, part).float().cpu().numpy().tobytes())
        partial_of(self._path).replace(self._path)

    def _look_up(self, images: ImageSet) -> Tensor:
        places = places_in(images.rows.cpu().numpy(), self.site.training_images.rows.cpu().numpy())
        return move(torch.from_numpy(np.load(self._path, mmap_mode="r")[places]), images.compute.device)


def parts_of(images: ImageSet) -> Iterator[ImageSet]:
    """Yield the images in parts, which are small if the images are large, so that progress shows."""
    size = max(32, min(IMAGES_AT_ONCE, PIXELS_AT_ONCE // images.pixels.shape[1] ** 2))
    for start in track(range(0, len(images), size), f"Features of {len(images)} images"):
        yield images.subset(torch.arange(start, min(start + size, len(images))))
