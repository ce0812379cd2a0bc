"""The one table of methods. Their code is imported only when one is used."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import create_model

from can_flower.config import Section
from can_flower.errors import InputError, suggestion
from can_flower.imports import address_of, import_object

BASE_STRATEGY = "strategies.continual:ContinualStrategy"
BASE_LEARNER = "client_app.learners.base:Learner"


@dataclass(frozen=True, kw_only=True)
class Method:
    """A strategy and a learner, each a class or its ``module:name``."""

    strategy: type | str = BASE_STRATEGY
    learner: type | str = BASE_LEARNER
    summary: str = ""
    needs: str = "nothing"
    leaves_a_site: str = "model weights, class counts"

    @property
    def strategy_class(self) -> Any:
        return import_object(self.strategy) if isinstance(self.strategy, str) else self.strategy

    @property
    def learner_address(self) -> str:
        return self.learner if isinstance(self.learner, str) else address_of(self.learner)

    @property
    def options(self) -> type[Section]:
        """The settings under ``method``: those of both halves."""
        halves = (self.strategy_class.Options, import_object(self.learner_address).Options)
        return create_model("Options", __base__=halves, name=(str, ...))


METHODS = {
    "can": Method(
        strategy="strategies.can:CanStrategy",
        learner="client_app.learners.can:CanLearner",
        summary="Clients As Navigators: synthetic replay guided by experts, with a budget for each site",
        needs="each site's own model on the server",
        leaves_a_site="model weights, class counts, accuracy by class, forgetting weights",
    ),
    "can-plus": Method(
        strategy="strategies.can:CanPlusStrategy",
        learner="client_app.learners.can:CanLearner",
        summary="CAN under a Gaussian head that follows the features' drift; the best choice from scratch",
        needs="each site's own model on the server",
        leaves_a_site="what can sends, feature sums by class, second moments of features",
    ),
    "closed-form": Method(
        strategy="strategies.closed_form:ClosedFormStrategy",
        summary="A frozen backbone under the Gaussian head; one exchange per task, no training",
        needs="a pretrained backbone",
        leaves_a_site="class counts, feature sums by class, second moments of features",
    ),
    "finetune": Method(summary="Federated averaging on the current task alone; the lower bound"),
    "joint": Method(
        strategy="strategies.joint:JointStrategy",
        summary="Every class in one task; the upper bound",
        needs="all images at once",
    ),
    "lwf": Method(
        strategy="strategies.teacher:TeacherStrategy",
        learner="client_app.learners.lwf:LwfLearner",
        summary="Learning without Forgetting: distillation from the last task's model, on new images",
    ),
}


def find_method(name: object) -> Method:
    """A method of the table, or a user's own as ``module:NAME`` or ``file.py:NAME``."""
    if isinstance(name, str) and ":" in name:
        method = import_object(name)
        if not isinstance(method, Method):
            raise InputError(f"method.name: {name!r} is not a server_app.methods.Method.")
        return method
    if not isinstance(name, str) or name not in METHODS:
        raise InputError(f"method.name: there is no method {name!r}.{suggestion(str(name), METHODS)}")
    return METHODS[name]


def check_options(values: Mapping[str, Any]) -> dict[str, Any]:
    """The ``method`` section, checked and with every default filled in."""
    return find_method(values["name"]).options.parse(values, "method.").model_dump(mode="json")
