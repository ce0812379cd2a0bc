"""The ways of turning a task's final model into the model that predicts."""

from can_flower.config import Settings
from can_flower.messages import Payload
from can_flower.messages.training import OwnPredictor
from can_flower.methods.table import method_of
from strategies.heads.base import CommitteeHead, Head, TrainedHead
from strategies.heads.gaussian import GaussianHead


def head_for(settings: Settings, state: Payload) -> Head:
    """Return the head that the method and its options ask for. ``state`` is the strategy's."""
    for exchange in method_of(settings).exchanges:
        if issubclass(exchange, OwnPredictor):
            return CommitteeHead(exchange)
    return GaussianHead(settings, state) if settings.method.get("head") == "gaussian" else TrainedHead()
