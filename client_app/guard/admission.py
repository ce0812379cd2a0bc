"""Refusing a message that asks for more than the site's policy, or the run's own settings, allow.

Every message has the run's settings, so the first one is refused, before any work.
"""

from can_flower.config import Settings
from can_flower.config.conflicts import conflicts
from can_flower.errors import RefusalError
from can_flower.head.exchanges import FeatureSums
from can_flower.messages import FEWEST_IN_A_SUM
from can_flower.messages.envelope import Envelope
from can_flower.messages.exchange import Exchange, Reveals
from can_flower.messages.reports import ModelScores
from can_flower.methods.table import method_of
from client_app.guard.policy import Policy

TRAINS_LIKE_ADAPT = "finetune"


def admit(policy: Policy | None, kind: str, envelope: Envelope) -> type[Exchange]:
    """Return the site's own class for the exchange that a message names, or raise ``RefusalError``."""
    settings = envelope.settings
    name = str(settings.method.get("name"))
    if policy and name not in policy.methods:  # Before anything that the name stands for is imported.
        raise RefusalError.by_policy("methods", f"it does not list {name}")
    method = method_of(settings)
    if method.digest != envelope.declarations:
        raise RefusalError("its copy of the run's method declares other exchanges than the server's.")
    exchanges = list(method.exchanges_under(settings))
    if policy:
        _require_protection(policy, settings, exchanges)
    if found := conflicts(settings):
        raise RefusalError(found[0])
    if envelope.split.held_out and not any(issubclass(exchange, ModelScores) for exchange in exchanges):
        raise RefusalError("the server keeps images out of training, but the run neither scores nor calibrates.")
    for exchange in exchanges:
        if (exchange.kind, exchange.label()) == (kind, envelope.exchange):
            _require_masks(policy, exchange, envelope)
            return exchange
    raise RefusalError(f"the server asks for {envelope.exchange or kind!r}, which the run's method does not declare.")


def admit_request(policy: Policy | None, request: Exchange) -> None:
    """Refuse a request for sums over fewer images than the policy allows. Noise stands in for that minimum."""
    if policy and not request.sensitivity():
        _require_minimum(policy, getattr(request, "minimum_count", policy.minimum_count))


def _require_protection(policy: Policy, settings: Settings, exchanges: list[type[Exchange]]) -> None:
    private, masked = settings.privacy.epsilon, settings.federation.secure_sums
    if settings.model.adapt and TRAINS_LIKE_ADAPT not in policy.methods:
        raise RefusalError.by_policy("methods", f"model.adapt trains weights, so it must list {TRAINS_LIKE_ADAPT} too")
    if policy.epsilon and not private:
        raise RefusalError.by_policy("epsilon", "the run needs privacy.epsilon")
    if policy.secure_sums and not masked:
        raise RefusalError.by_policy("secure_sums", "the run needs federation.secure_sums=true")
    if not (policy.individual_models or masked) and any(each.reveals >= Reveals.WEIGHTS for each in exchanges):
        cause = "the run needs federation.secure_sums=true, or a method that trains nothing"
        raise RefusalError.by_policy("individual_models", cause)
    if not private and any(issubclass(exchange, FeatureSums | ModelScores) for exchange in exchanges):
        _require_minimum(policy, int(settings.method.get("minimum_count", 0)))


def _require_minimum(policy: Policy, asked: int) -> None:
    if asked < policy.minimum_count:
        cause = f"method.minimum_count is {asked}, and must be at least {policy.minimum_count}"
        raise RefusalError.by_policy("minimum_count", cause)


def _require_masks(policy: Policy | None, exchange: type[Exchange], envelope: Envelope) -> None:
    """Refuse to leave the masks off a sum of a masked run. A policy also refuses a sum of which the site is all."""
    masked_run, masks = envelope.settings.federation.secure_sums, envelope.masks
    if masks and not masked_run:
        raise RefusalError("the server asks for masks in a run that has none.")
    if not (masked_run and exchange.combine) or (masks and len(masks.keys) >= FEWEST_IN_A_SUM):
        return
    cause = f"the server asks for its own answer to {exchange.name!r}, {'in a sum alone' if masks else 'unmasked'}"
    if policy and not policy.individual_models and exchange.reveals >= Reveals.WEIGHTS:
        raise RefusalError.by_policy("individual_models", cause)
    if policy and policy.secure_sums:
        raise RefusalError.by_policy("secure_sums", cause)
    if not masks:
        raise RefusalError(f"federation.secure_sums is on, but {cause}.")
