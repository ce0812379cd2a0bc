"""The check of the sites' labels before a task is learnt: by the server, or under masks by each site itself."""

from can_flower.config import OUR_NETWORKS
from can_flower.config.conflicts import MIN_SITES
from can_flower.defence.exchanges import LabelsAgainstHead, OwnLabelCheck
from can_flower.defence.labels import COMPARED_FEATURES, as_many_sites
from can_flower.head.exchanges import LabelCheck, Moments
from can_flower.head.gaussian import Gaussians
from can_flower.messages import Bundle
from can_flower.models.classifier import Classifier
from can_flower.models.descriptor import DescriptorOptions, is_sparse
from strategies.defence import sums, suspects
from strategies.federation.loop import Federation


def check_before_training(sites: Federation, model: Classifier, minimum_count: int) -> None:
    """Have the sites' classes compared in the features of a model that has yet to learn them."""
    exchange = next((kind for kind in (LabelCheck, OwnLabelCheck) if kind in sites.exchanges), None)
    if not exchange or len(sites.names) < MIN_SITES:
        return
    settings = sites.settings
    # A network that has learnt nothing yet tells classes apart better by all its stages than by its last.
    descriptor = DescriptorOptions(descriptor="stages" if settings.model.name in OUR_NETWORKS else "features")
    extractor = Classifier(settings, descriptor).with_backbone_of(model)
    request = exchange(
        descriptor=descriptor,
        classes=len(sites.task.classes),
        width=extractor.width if sites.masked else min(extractor.width, COMPARED_FEATURES),
        minimum_count=minimum_count,
        feature_extractor=extractor.pack(),
        sparse=sites.masked and is_sparse(extractor.backbone, settings.data.image_size, extractor.head.weight.device),
    )
    sites.each(request, sites.names)


def check_before_sums(sites: Federation, request: Moments, stored: Gaussians | None) -> None:
    """Have the sites check their classes in the features that they are about to sum, if masks will hide those sums.

    A site that an earlier stage has left out offers the same images again, often alone. It compares with the head.
    """
    if OwnLabelCheck not in sites.exchanges:
        return
    fields = dict(request) | {"tallied": False}
    earlier = range(1, sites.roster.delivery.envelope.first_task + 1)
    left_out = {site for task in earlier for site in suspects.excluded(sites.defence.state.values, task)}
    if stored and (asked := sorted(left_out.intersection(sites.names))):
        statistics = sums.summarise_stored(stored, sites.task.classes).classes
        assert statistics
        reference = Bundle.of(as_many_sites(statistics))
        sites.each(LabelsAgainstHead(**fields | {"sparse": False}, reference=reference), asked)
    if len(sites.names) >= MIN_SITES:
        sites.each(OwnLabelCheck(**fields))
