"""The check of the sites' labels before a task is learnt: by the server, or under masks by each site itself."""

from can_flower.config import OUR_NETWORKS
from can_flower.config.conflicts import MIN_SITES
from can_flower.defence.exchanges import OwnLabelCheck
from can_flower.defence.labels import COMPARED_FEATURES
from can_flower.head.exchanges import LabelCheck, Moments
from can_flower.models.classifier import Classifier
from can_flower.models.descriptor import DescriptorOptions, is_sparse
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


def check_before_sums(sites: Federation, request: Moments) -> None:
    """Have the sites check their classes in the features that they are about to sum, if masks will hide those sums."""
    if OwnLabelCheck in sites.exchanges and len(sites.names) >= MIN_SITES:
        sites.each(OwnLabelCheck(**dict(request) | {"tallied": False}))
