"""Whether a message asks for more than the site's policy, or the run's own promises, allow.

Every message has the run's settings, so the first one is refused, before any work.
"""

from importlib.util import find_spec

from can_flower.errors import RefusalError
from can_flower.head.exchanges import Moments
from can_flower.imports import import_object
from can_flower.messages import Payload
from can_flower.messages.envelope import Envelope
from can_flower.privacy.coverage import uncovered
from client_app.guard.policy import BUILT_IN, Policy

WITHOUT_IMAGES = ("query.describe", "query.close")
"""In a private run, these kinds are answered without a look at any image."""


def learner_of(method: str) -> str:
    """The address of a method's learner, as the code that is installed here has it."""
    if method not in BUILT_IN:
        return import_object(method).learner_address
    name = "can" if method == "can-plus" else method
    module = f"client_app.learners.methods.{name.replace('-', '_')}"
    return (
        f"{module}:{name.title().replace('-', '')}Learner" if find_spec(module) else "client_app.learners.base:Learner"
    )


def admit(policy: Policy | None, kind: str, envelope: Envelope, request: Payload) -> None:
    if policy:
        _require_listed(policy, envelope)
        _require_protection(policy, envelope)
        if not envelope.settings.privacy.epsilon:  # Noise stands in for the minimum.
            _require_minimum(policy, kind, envelope, request)
    if envelope.settings.privacy.epsilon:
        _require_covered(kind, envelope)


def _require_listed(policy: Policy, envelope: Envelope) -> None:
    name = str(envelope.settings.method.get("name"))
    if name not in policy.methods:
        raise RefusalError.by_policy("methods", f"it does not list {name}")
    if envelope.learner != learner_of(name):
        raise RefusalError.by_policy(
            "methods", f"the learner that the server names is not the one that {name} has here"
        )


def _require_protection(policy: Policy, envelope: Envelope) -> None:
    settings = envelope.settings
    if policy.epsilon and not settings.privacy.epsilon:
        raise RefusalError.by_policy("epsilon", "the run needs privacy.epsilon")
    if settings.federation.secure_sums:
        return
    if policy.secure_sums:
        raise RefusalError.by_policy("secure_sums", "the run needs federation.secure_sums=true")
    if not policy.individual_models and settings.method["name"] != "closed-form":
        raise RefusalError.by_policy(
            "individual_models", "the run needs federation.secure_sums=true, or method.name=closed-form"
        )


def _require_minimum(policy: Policy, kind: str, envelope: Envelope, request: Payload) -> None:
    method, values = envelope.settings.method, request.values
    sums = method.get("head") == "gaussian" or envelope.settings.federation.defence == "robust"
    asked = [method.get("minimum_count", 0)] if sums else []
    if "minimum_count" in values and (kind != "query.calibrate" or values.get("set_aside")):
        asked.append(values["minimum_count"])
    if (lowest := min(map(int, asked), default=policy.minimum_count)) < policy.minimum_count:
        raise RefusalError.by_policy(
            "minimum_count", f"method.minimum_count is {lowest}, and must be at least {policy.minimum_count}"
        )


def _require_covered(kind: str, envelope: Envelope) -> None:
    if cause := uncovered(envelope.settings):
        raise RefusalError(cause)
    sums = (kind, envelope.exchange, envelope.round) == ("query.exchange", Moments.terms.name, 0)
    if envelope.split.held_out or not (sums or kind in WITHOUT_IMAGES):
        raise RefusalError("privacy.epsilon covers the sums of the Gaussian head, and the server asks for more.")
