"""A site's round of tuning the backbone's low-rank factors, so that its own classes lie further apart."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from can_flower.data.images import ImageSet
from can_flower.errors import RefusalError
from can_flower.messages import Tensors
from can_flower.messages.adaptation import BATCH_SIZE, LEARNING_RATE, MOST_STEPS, Adaptation
from can_flower.messages.exchange import answers
from can_flower.models import low_rank
from can_flower.privacy import persons
from can_flower.training import seeds
from can_flower.training.loop import descend, outputs
from can_flower.training.transfers import move_all
from client_app.handlers.moments import subset_of
from client_app.learners.base import frozen_model
from client_app.site.context import Site

LOGIT_SCALE = 16


@answers(Adaptation)
def adaptation(site: Site, request: Adaptation) -> Tensors:
    """Tune the factors for one pass over the images, less those that will calibrate the head."""
    backbone = frozen_model("features", request.feature_extractor, site.settings, site.compute).backbone
    received = move_all(request.factors.tensors(), site.compute.device)
    if _shapes(received) != _shapes(low_rank.initial_factors(backbone)):
        raise RefusalError("the factors that the server asks it to tune do not fit its network.")
    factors = {name: each.float().clone().requires_grad_() for name, each in received.items()}
    images = subset_of(site.training_images, "fitted", site.envelope.split.head_calibration, request.minimum_count)
    purpose = (site.settings.seed, site.name, request.name, site.envelope.repeat or 0)
    order = torch.randperm(len(images), generator=seeds.generator(torch.device("cpu"), *purpose))
    images = images.subset(order[: MOST_STEPS * BATCH_SIZE])
    steps = 0
    if persons.count(images) >= request.minimum_count and len(images.labels.unique()) > 1:
        with low_rank.applied(backbone, factors):
            steps = _tune(site, backbone, factors, images, seeds.generator(site.compute.device, *purpose))
    changes = {name: steps * (factors[name].detach() - each) for name, each in received.items()}
    return changes | {"steps": torch.tensor(steps)}


def prototype_loss(features: Tensor, labels: Tensor, means: Tensor) -> Tensor:
    """Return the cross-entropy of a classifier that goes by the angle to each class's mean, seen from their centre."""
    centre = means.mean(0)
    cosines = functional.normalize(features - centre) @ functional.normalize(means - centre).T
    return functional.cross_entropy(LOGIT_SCALE * cosines, labels)


def _tune(site: Site, backbone: nn.Module, factors: Tensors, images: ImageSet, random: torch.Generator) -> int:
    """Train the factors towards the means of the site's own classes, which never leave it. Return the steps."""
    classes = images.labels.unique()
    members = (classes[:, None] == images.labels).float()
    means = members @ outputs(backbone, images) / members.sum(1, keepdim=True)
    optimiser = torch.optim.Adam(factors.values(), LEARNING_RATE)
    steps = 0
    for batch in images.epoch(BATCH_SIZE, site.settings.data.augmentation, random):
        descend(optimiser, prototype_loss(backbone(batch.images), torch.searchsorted(classes, batch.labels), means))
        steps += 1
    return steps


def _shapes(tensors: Tensors) -> dict[str, torch.Size]:
    return {name: each.shape for name, each in tensors.items()}
