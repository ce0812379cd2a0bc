"""pFedDIL (Li et al., ECCV 2024) on the server: federated averaging, and each site's own predictor."""

from collections.abc import Iterator

from can_flower.head.exchanges import End
from can_flower.models.classifier import Classifier
from strategies.continual import ContinualStrategy
from strategies.heads.committee import CommitteeOptions, committees


class PfeddilStrategy(ContinualStrategy):
    Options = CommitteeOptions

    def after_task(self) -> None:
        self.sites.each(End())

    def predictors(self) -> Iterator[Classifier]:
        return committees(self.sites, gated=True)
