"""A site's part in fitting patch filters."""

import zlib
from collections.abc import Iterator

import torch
from torch import Tensor

from can_flower.data.images import ImageSet
from can_flower.head import patch_fitting
from can_flower.head.patch_exchanges import AboutLayer, PatchClusters, PatchSpread
from can_flower.messages import Tensors
from can_flower.models.patches import Patches
from client_app.handlers.moments import usable


def network_of(asked: AboutLayer, data: ImageSet) -> Patches:
    """As far as it has been fitted."""
    network = Patches(asked.network, data.pixels.shape[1])
    network.load_state_dict(asked.fitted.tensors(), strict=False)
    return network.work_on(data.compute)


def fold_of(data: ImageSet, asked: AboutLayer) -> ImageSet:
    """An image's own pixels choose its fold, whichever site has it. A fold below the minimum count is left out."""
    data = usable(data, asked.minimum_count)
    pixels = data.pixels.cpu().numpy()
    checksums = (zlib.crc32(pixels[row].tobytes()) for row in data.rows.tolist())
    chosen = [index for index, checksum in enumerate(checksums) if checksum % asked.folds == asked.fold]
    return data.subset(chosen if len(chosen) >= asked.minimum_count else [])


def _inputs(data: ImageSet, network: Patches, asked: AboutLayer) -> Iterator[Tensor]:
    return (network.maps_below(asked.layer, batch.images) for batch in fold_of(data, asked).in_order())


def spread_sums(data: ImageSet, network: Patches, asked: PatchSpread) -> Tensors:
    sums = patch_fitting.no_spread_sums(asked.length, data.compute.device)
    for maps in _inputs(data, network, asked):
        vectors = maps if asked.vectors == "channels" else network.layers[asked.layer].patches(maps)
        patch_fitting.add_spread(sums, vectors.reshape(-1, asked.length).double())
    return sums


def cluster_sums(data: ImageSet, network: Patches, asked: PatchClusters) -> Tensors:
    """A filter whose patches are from fewer than ``minimum_count`` images gets zeros: its sum might be one patch."""
    layer, device = network.layers[asked.layer], data.compute.device
    sums = torch.zeros(asked.filters, asked.length, dtype=torch.float64, device=device)
    responses, images = sums.new_zeros(2, asked.filters)
    for maps in _inputs(data, network, asked):
        patches = layer.patches(maps)
        chosen, strengths = patch_fitting.nearest(layer.responses(patches), signless=layer.recipe.signless)
        sums.index_add_(0, chosen.flatten(), (patches * strengths.double()[..., None]).flatten(0, 1))
        responses.index_add_(0, chosen.flatten(), strengths.double().flatten())
        images += sums.new_zeros(len(chosen), asked.filters).scatter_(1, chosen, 1).sum(0)
    enough = images >= asked.minimum_count
    return {"sums": sums * enough[:, None], "responses": responses * enough}
