"""The server's part in fitting patch filters: layer by layer, from sums over the sites' images of one task."""

import math
from itertools import count
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import functional

from can_flower.console import track
from can_flower.errors import InputError
from can_flower.head import patch_fitting
from can_flower.head.exchanges import PatchClusters, PatchMoments, UsableImages
from can_flower.head.patch_fitting import PrincipalAxes
from can_flower.messages import Bundle, Tensors
from can_flower.models.patches import Patches, PatchLayer, rounded
from can_flower.training import seeds
from strategies.federation.loop import Federation

PASSES = 3
"""Steps of k-means. Each reads other images, or the difference of two sums would reveal a few patches."""
PATCHES_IN_A_FOLD = 200_000
"""About the most that one exchange reads, over all sites."""


class FilterFitting:
    """Fits a patch network's filters, by asking the sites for sums over their patches."""

    def __init__(self, network: Patches, sites: Federation, minimum_count: int) -> None:
        self.network = network
        self.sites = sites
        self.minimum_count = minimum_count
        self.fitted: Tensors = {}
        self.repeats = count()
        self.images = int(sites.total(UsableImages(minimum_count=minimum_count))["count"])

    def fit(self) -> None:
        """Fit each layer in turn, and load the result into the network."""
        for index, layer in enumerate(track(self.network.layers, "Layers of filters")):
            if layer.below:
                pca = self._pca(index, "channels", layer.below)
                self._store(index, ("components", "offset"), pca.axes.T[: layer.recipe.channels], pca)
            self._fit_filters(index, layer)
        self.network.load_state_dict(self.fitted)

    def _fit_filters(self, index: int, layer: PatchLayer) -> None:
        """Fit one layer's filters by spherical k-means on whitened patches."""
        pca = self._pca(index, "patches", layer.length)
        white = patch_fitting.whitening(pca, layer.recipe.whitening)
        random = seeds.generator(torch.device("cpu"), self.sites.settings.seed, "filters", index)
        # Directions start as draws from a Gaussian that is spread as the whitened patches are.
        colouring = patch_fitting.whitening(pca, layer.recipe.whitening - 0.5)
        directions = functional.normalize(torch.randn(layer.filters.shape, generator=random).double() @ colouring)
        for fold in range(PASSES):
            self._store(index, ("filters", "bias"), directions @ white, pca)
            fields = self._request_fields(index, layer.length) | {
                "fold": fold,
                "folds": max(self._folds(layer), PASSES),
            }
            total = self.sites.total(PatchClusters(filters=len(directions), **fields), repeat=next(self.repeats))
            centred = total["sums"] - total["responses"][:, None] * pca.mean
            directions = patch_fitting.next_directions(directions, centred, white)
        self._store(index, ("filters", "bias"), patch_fitting.unit_deviation(directions @ white, pca), pca)

    def _pca(self, index: int, vectors: Literal["channels", "patches"], length: int) -> PrincipalAxes:
        """Return the principal axes of a layer's input channels or patches, over all sites."""
        folds = self._folds(self.network.layers[index])
        request = PatchMoments(vectors=vectors, fold=0, folds=folds, **self._request_fields(index, length))
        total = self.sites.total(request, repeat=next(self.repeats))
        if not total["count"]:
            raise InputError(self.sites.roster.too_few(self.minimum_count, "any class to fit filters on"))
        return patch_fitting.principal_axes(total)

    def _folds(self, layer: PatchLayer) -> int:
        """Return how many folds to split the images into.

        There are never so many that a site's part of one is likely to be below the minimum count.
        """
        in_a_fold = max(PATCHES_IN_A_FOLD / layer.side**2, 4 * self.minimum_count * len(self.sites.names))
        return max(1, math.ceil(self.images / in_a_fold))

    def _request_fields(self, index: int, length: int) -> dict[str, Any]:
        """Return the fields that all requests about a layer have."""
        network = {"network": self.network.name, "fitted": Bundle.of(self.fitted)}
        return network | {"minimum_count": self.minimum_count, "layer": index, "length": length}

    def _store(self, index: int, names: tuple[str, str], matrix: Tensor, pca: PrincipalAxes) -> None:
        """Store a fitted matrix, and the offset that centres its output, under these two names."""
        matrix = rounded(matrix)
        offset = rounded(-matrix.double() @ pca.mean)
        for name, tensor in zip(names, (matrix, offset), strict=True):
            self.fitted[f"layers.{index}.{name}"] = tensor
