"""``Method``: how a user's file declares a method of its own."""

import inspect
from dataclasses import dataclass

from can_flower.errors import UPGRADE_STEP, InputError
from can_flower.messages.exchange import Exchange, Reveals
from can_flower.messages.training import OwnUpdate, Train
from can_flower.methods.table import SHARED_EXCHANGES, Declaration
from strategies.continual import ContinualStrategy


@dataclass(frozen=True, kw_only=True)
class Method(Declaration):
    """A strategy, a learner and their ``exchanges``. They are checked against each other when the file is loaded."""

    def __post_init__(self) -> None:
        self._refuse_hand_read_exchanges()
        if self.strategy_class.combine is not ContinualStrategy.combine and self.round and self.round.combine:
            if self.round is not Train:
                raise InputError(f"{self.round.__name__} needs combine = None, since the strategy overrides combine.")
            object.__setattr__(self, "round", OwnUpdate)
        names = {exchange.name for exchange in SHARED_EXCHANGES}
        for exchange in self.own_exchanges:
            _require_terms(exchange)
            if exchange.name in names:
                raise InputError(f"{exchange.__name__} needs another name, since {exchange.name!r} is taken.")
            if not self.learner_class.handler_of(exchange):
                raise InputError(f"The learner has no method that is marked @answers({exchange.__name__}).")
            names.add(exchange.name)
        for name, handler in inspect.getmembers(self.learner_class, lambda member: hasattr(member, "exchange")):
            if handler.exchange is not Train and not any(issubclass(each, handler.exchange) for each in self.exchanges):
                raise InputError(f"The learner's {name} answers {handler.exchange.__name__}, which `exchanges` lacks.")

    def _refuse_hand_read_exchanges(self) -> None:
        handlers = inspect.getmembers(self.learner_class, lambda member: not hasattr(member, "exchange"))
        hooks = [name for name, _ in handlers if name.startswith("answer_")]
        hooks += [name for name in dir(self.strategy_class) if name == "check_reply"]
        if hooks:
            raise InputError(f"{hooks[0]} is no longer called. {UPGRADE_STEP}")


def _require_terms(exchange: object) -> None:
    if not (isinstance(exchange, type) and issubclass(exchange, Exchange)):
        raise InputError(f"exchanges must list subclasses of Exchange, not {exchange!r}.")
    if not str(getattr(exchange, "name", "")).isidentifier():
        raise InputError(f'{exchange.__name__} needs a name, such as name = "class_sums".')
    if getattr(exchange, "combine", "") not in ("sum", "mean", None):
        raise InputError(f'{exchange.__name__} needs combine = "sum", "mean" or None.')
    if not isinstance(getattr(exchange, "reveals", None), Reveals):
        raise InputError(f"{exchange.__name__} needs to say what it reveals, such as reveals = Reveals.FEATURE_SUMS.")
