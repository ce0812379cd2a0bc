"""The server's half of ``model.adapt``: rounds in which the sites tune the backbone's low-rank factors."""

from can_flower.console import track, warn
from can_flower.errors import InputError
from can_flower.messages import Bundle
from can_flower.messages.adaptation import LARGEST_CHANGE, Adaptation
from can_flower.models import low_rank
from can_flower.models.classifier import Classifier
from strategies.defence.label_check import check_before_training
from strategies.federation.loop import Federation


def adapt(model: Classifier, sites: Federation, minimum_count: int) -> None:
    """Average the sites' changes by their steps in each round, and at the end merge the factors into the backbone."""
    settings = sites.settings.model
    if not (factors := low_rank.initial_factors(model.backbone)):
        raise InputError(f"model.adapt tunes linear layers, and {settings.name} has none. Take a transformer.")
    check_before_training(sites, model, minimum_count)
    network = model.pack()
    for number in track(range(settings.adapt), "Adapting the backbone"):
        request = Adaptation(feature_extractor=network, factors=Bundle.of(factors), minimum_count=minimum_count)
        total = sites.total(request, repeat=number)
        if not (steps := int(total.pop("steps"))):
            warn(f"model.adapt ends early: no site has two classes of the first task, and {minimum_count} persons.")
            break
        for name, change in total.items():
            factors[name] += (change / steps).clamp(-LARGEST_CHANGE, LARGEST_CHANGE)
    low_rank.merge(model.backbone, factors)
