"""A site's part in the defence's check of labels: its sums of a few features, and under masks its own verdict."""

from torch import Tensor

from can_flower.defence.exchanges import LabelsAgainstHead, LabelSums, OwnLabelCheck
from can_flower.defence.labels import check_own_classes, contribution_to_check
from can_flower.errors import RefusalError
from can_flower.head.exchanges import LabelCheck, Moments
from can_flower.head.gaussian import evenly
from can_flower.messages import Tensors
from can_flower.messages.exchange import answers
from client_app.guard.masks import census_total
from client_app.handlers.moments import admitted_images, guarded_extractors, task_moments
from client_app.site.context import Site
from client_app.site.features import Extractor, Features


@answers(LabelCheck)
def label_check(site: Site, request: LabelCheck) -> Tensors:
    """Return the sums of ``width`` of the features, for the server to compare."""
    features = Features(site, request.feature_extractor, request.descriptor)
    return _sums_of_some(site, request, features.extractor(keep=False), evenly(features.width, request.width))


@answers(LabelSums)
def label_sums(site: Site, request: LabelSums) -> Tensors:
    """Return the site's part of the total with which each site compares its classes."""
    extract, *_ = guarded_extractors(site, request, keep=True)
    sums = _sums_of_some(site, request, extract, evenly(request.width, request.compared_width))
    return contribution_to_check({name: each.cpu() for name, each in sums.items()})


@answers(OwnLabelCheck)
def own_label_check(site: Site, request: OwnLabelCheck) -> Tensors:
    """Compare the site's classes with the others', and say only what looks wrong."""
    census = request.label_census()
    return request.answer_of(check_own_classes(label_sums(site, census), census_total(site, census, label_sums)))


@answers(LabelsAgainstHead)
def labels_against_head(site: Site, request: LabelsAgainstHead) -> Tensors:
    """Compare the site's classes with the head's, and say only what looks wrong."""
    own, reference = label_sums(site, request.label_census()), request.reference.tensors()
    if {name: each.shape for name, each in reference.items()} != {name: each.shape for name, each in own.items()}:
        raise RefusalError("the head's moments that the server has sent do not fit its own.")
    return request.answer_of(check_own_classes(own, {name: each + reference[name] for name, each in own.items()}))


def _sums_of_some(site: Site, request: Moments, extract: Extractor, kept: Tensor) -> Tensors:
    images = admitted_images(site, request)
    return task_moments(images, site.task, request.layout(), lambda part: extract(part)[:, kept])
