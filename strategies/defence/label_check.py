"""The defence's check of the sites' labels, before a task's training can learn wrong ones."""

from can_flower.config import OUR_NETWORKS
from can_flower.head.exchanges import LabelCheck
from can_flower.messages import Payload
from can_flower.models.classifier import Classifier
from can_flower.models.descriptor import DescriptorOptions
from strategies.defence.sums import COMPARED_FEATURES
from strategies.defence.suspects import MIN_SITES
from strategies.federation.sites import Sites


def check_labels(sites: Sites, minimum_count: int) -> None:
    """A network that has learnt nothing yet tells classes apart better by all its stages than by its last."""
    if len(sites.names) < MIN_SITES:
        return
    descriptor = DescriptorOptions(descriptor="stages" if sites.settings.model.name in OUR_NETWORKS else "features")
    describer = Classifier(sites.settings, descriptor).with_backbone_of(sites.model)
    question = LabelCheck(
        descriptor=descriptor,
        classes=len(sites.task.classes),
        width=min(describer.width, COMPARED_FEATURES),
        minimum_count=minimum_count,
        describer=describer.pack(),
    )
    sites.watch.check_labels(sites.each(question, dict.fromkeys(sites.names, Payload())))
