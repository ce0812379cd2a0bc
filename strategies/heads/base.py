"""``Head``, and the two kinds of it that keep no state."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator

from can_flower.data.split import DataSplit
from can_flower.data.tasks import Task
from can_flower.errors import FederationError
from can_flower.messages.training import OwnPredictor
from can_flower.models.classifier import Classifier
from strategies.federation.loop import Federation


class Head(ABC):
    minimum_count: int | None = None
    """The fewest images that a site must have of a class for them to enter the head, if there is such a limit."""
    tally: Counter[str]
    """Under masks or with groups, the last task's images that were ``offered``, ``summed`` and set ``aside``."""
    added = 0
    """How many images the last ``fit`` has summed."""

    @property
    def calibrates_itself(self) -> bool:
        """Whether nothing else learns, so that images can first calibrate the head and then enter it."""
        return False

    @abstractmethod
    def fit(self, model: Classifier, task: Task, federation: Federation, split: DataSplit) -> Iterable[Classifier]:
        """Return the model to evaluate and publish. Training goes on from ``model``, which stays as it is.

        If there is one for each site, accuracy is their mean and the first is published.
        """


class TrainedHead(Head):
    """The global model's own last layer."""

    def fit(self, model: Classifier, task: Task, federation: Federation, split: DataSplit) -> Iterable[Classifier]:
        return [model]


class CommitteeHead(Head):
    """Each site's own predictor. They come to the server one at a time, since only it has the test images."""

    def __init__(self, exchange: type[OwnPredictor]) -> None:
        self.exchange = exchange

    def fit(self, model: Classifier, task: Task, federation: Federation, split: DataSplit) -> Iterator[Classifier]:
        request = self.exchange(settings=federation.settings, tasks=len(task.history), classes=len(task.names))
        found = False
        for site in sorted(federation.roster.nodes):
            if weights := federation.each(request, [site]).get(site):
                found = True
                yield request.committee(weights).load(weights)
        if not found:
            raise FederationError("No site sent a predictor.")
