"""A site's sums for fitting patch filters."""

import zlib
from collections.abc import Iterator

import torch
from torch import Tensor

from can_flower.data.images import ImageSet
from can_flower.head import patch_fitting
from can_flower.head.exchanges import LayerSums, PatchClusters, PatchMoments, UsableImages
from can_flower.messages import Tensors
from can_flower.messages.exchange import answers
from can_flower.models.patches import Patches
from can_flower.privacy import persons
from client_app.site.context import Site


@answers(UsableImages)
def usable_images(site: Site, request: UsableImages) -> Tensors:
    """Count the images that may enter a sum."""
    return {"count": torch.tensor(len(_usable(site, request.minimum_count)))}


@answers(PatchMoments)
def patch_moments(site: Site, request: PatchMoments) -> Tensors:
    """Return the moments of a layer's input channels, or of its patches."""
    images = site.summed_images = fold_of(_usable(site, request.minimum_count), request)
    network = _network(request, images)
    sums = patch_fitting.zero_sums(request.length, images.compute.device)
    for maps in _inputs(images, network, request):
        vectors = maps if request.vectors == "channels" else network.layers[request.layer].patches(maps)
        patch_fitting.add_vectors(sums, vectors.reshape(-1, request.length).double())
    return sums


@answers(PatchClusters)
def patch_clusters(site: Site, request: PatchClusters) -> Tensors:
    """Return a step of k-means. A filter with patches of too few persons gets zeros: its sum might be one patch."""
    images = site.summed_images = persons.together(fold_of(_usable(site, request.minimum_count), request))
    network = _network(request, images)
    layer = network.layers[request.layer]
    sums = torch.zeros(request.filters, request.length, dtype=torch.float64, device=images.compute.device)
    responses, by_filter = sums.new_zeros(request.filters), persons.Tally(images, request.filters)
    for maps in _inputs(images, network, request):
        patches = layer.patches(maps)
        chosen, strengths = patch_fitting.nearest(layer.responses(patches), signless=layer.recipe.signless)
        sums.index_add_(0, chosen.flatten(), (patches * strengths.double()[..., None]).flatten(0, 1))
        responses.index_add_(0, chosen.flatten(), strengths.double().flatten())
        by_filter.add(sums.new_zeros(len(chosen), request.filters).scatter_(1, chosen, 1).bool())
    enough = by_filter.counts >= request.minimum_count
    return {"sums": sums * enough[:, None], "responses": responses * enough}


def fold_of(images: ImageSet, request: LayerSums) -> ImageSet:
    """Return the fold that is asked for, or nothing if it is below the minimum count.

    An image's own pixels choose its fold, whichever site has it.
    """
    pixels = images.pixels.cpu().numpy()
    checksums = (zlib.crc32(pixels[row].tobytes()) for row in images.rows.tolist())
    chosen = [index for index, checksum in enumerate(checksums) if checksum % request.folds == request.fold]
    fold = images.subset(chosen)
    return fold if persons.count(fold) >= request.minimum_count else images.subset([])


def _usable(site: Site, minimum_count: int) -> ImageSet:
    """Return the images that may enter these sums, which have no labels. Unmasked, small classes stay out here too."""
    images = site.training_images
    if site.envelope.masks:
        return images
    counts = persons.class_counts(images, len(site.task.names))
    return images.subset((counts[images.labels.cpu()] >= minimum_count).nonzero()[:, 0])


def _network(request: LayerSums, images: ImageSet) -> Patches:
    """Return the network as far as it has been fitted."""
    network = Patches(request.network, images.pixels.shape[1])
    network.load_state_dict(request.fitted.tensors(), strict=False)
    return network.work_on(images.compute)


def _inputs(images: ImageSet, network: Patches, request: LayerSums) -> Iterator[Tensor]:
    return (network.maps_below(request.layer, batch.images) for batch in images.in_order())
