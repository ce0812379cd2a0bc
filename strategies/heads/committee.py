"""The server's half of methods that have no one global predictor."""

from collections.abc import Iterator
from typing import Literal

from can_flower.errors import FederationError
from can_flower.head.exchanges import OwnPredictor
from can_flower.messages import Payload
from can_flower.models.classifier import Classifier
from strategies.continual import ContinualStrategy
from strategies.federation.sites import Sites


class CommitteeOptions(ContinualStrategy.Options):
    head: Literal["trained"] = "trained"


def committees(sites: Sites, *, gated: bool) -> Iterator[Classifier]:
    """Each site's predictor, because only the server has the test images. It holds one at a time."""
    task, found = sites.task, False
    question = OwnPredictor(settings=sites.settings, tasks=len(task.history), classes=len(task.names), gated=gated)
    for site in sorted(sites.roster.nodes):
        if weights := sites.each(question, {site: Payload()}).get(site):
            found = True
            yield question.committee(weights).load(weights)
    if not found:
        raise FederationError("No site sent a predictor.")
