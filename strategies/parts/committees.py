"""The server's half of methods that have no one global predictor."""

from collections.abc import Iterator
from typing import Literal

from pydantic import BaseModel, NonNegativeInt

from can_flower.errors import FederationError
from can_flower.messages import Payload
from can_flower.models.classifier import Classifier
from can_flower.models.committee import Committee
from strategies.parts.ending import EndingStrategy
from strategies.replies import read_like
from strategies.sites import Exchange


class Makeup(BaseModel):
    members: NonNegativeInt
    gated: bool


class CommitteeStrategy(EndingStrategy):
    """After each task every site sends its predictor, because only the server has the test images."""

    class Options(EndingStrategy.Options):
        head: Literal["trained"] = "trained"

    def predictors(self) -> Iterator[Classifier]:
        """One site at a time, so that the server holds one predictor."""
        found = False
        for site in sorted(self.sites.roster.nodes):
            for committee in self.sites.ask(Exchange("predictor", self._read), {site: Payload()}).values():
                if committee:
                    found = True
                    yield committee
        if not found:
            raise FederationError("No site sent a predictor.")

    def _read(self, reply: Payload) -> Committee | None:
        makeup = Makeup.model_validate(reply.values)
        if makeup.members > len(self.task.history):
            raise ValueError(f"its predictor has {makeup.members} members after {len(self.task.history)} tasks")
        if not makeup.members:
            return None
        committee, classes = Committee(self.settings, makeup.members, makeup.gated), len(self.task.names)
        committee.head.grow(makeup.members * (classes + 1) if makeup.gated else classes)
        return committee.load(read_like(reply.bundles["predictor"], committee.state_dict()))
