"""The one table of methods. Their code is imported only when one is used."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.util import find_spec
from typing import Any

from pydantic import create_model

from can_flower.config import Section
from can_flower.errors import InputError, suggestion
from can_flower.imports import address_of, import_object


@dataclass(frozen=True, kw_only=True)
class Method:
    """A strategy and a learner, each a class or its ``module:name``."""

    strategy: type | str = "strategies.continual:ContinualStrategy"
    learner: type | str = "client_app.learners.base:Learner"
    summary: str = ""
    needs: str = "nothing"
    leaves_a_site: str = "model weights, class counts"
    single_replies: bool = False
    """Whether an exchange needs each site's own answer, which secure sums would hide."""
    advice: str = ""
    """Said at the end of a run."""
    defaults: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Of options, where they differ from those that the halves declare."""

    @property
    def strategy_class(self) -> Any:
        return import_object(self.strategy) if isinstance(self.strategy, str) else self.strategy

    @property
    def learner_address(self) -> str:
        return self.learner if isinstance(self.learner, str) else address_of(self.learner)

    @cached_property
    def options(self) -> type[Section]:
        """The settings under ``method``: those of both halves."""
        halves = (self.strategy_class.Options, import_object(self.learner_address).Options)
        return create_model("Options", __base__=halves, name=(str, ...))


def _with_own_halves(name: str, method: Method) -> Method:
    """For ``re-fed``, those are ``ReFedStrategy`` and ``ReFedLearner``, if there is such a file ``re_fed.py``."""
    module, title = name.replace("-", "_"), name.title().replace("-", "")
    homes = {"strategy": f"strategies.methods.{module}", "learner": f"client_app.learners.methods.{module}"}
    own: dict[str, Any] = {half: f"{home}:{title}{half.title()}" for half, home in homes.items() if find_spec(home)}
    return replace(method, **own)


_ROWS = {
    "can": Method(
        summary="Clients As Navigators: synthetic replay guided by experts, with a budget for each site",
        needs="each site's own model on the server",
        leaves_a_site="model weights, class counts, accuracy by class, forgetting weights",
        advice="That was the paper's method. For one that usually forgets less, run with method.name=can-plus.",
    ),
    "can-plus": Method(
        strategy="strategies.methods.can:CanStrategy",
        defaults={"head": "gaussian", "descriptor": "stages", "mirror": True, "shrinkage": 0.02},
        learner="client_app.learners.methods.can:CanLearner",
        summary="CAN under a Gaussian head that follows the features' drift; the best choice from scratch",
        needs="each site's own model on the server",
        leaves_a_site="what can sends, feature sums by class, second moments of features",
    ),
    "closed-form": Method(
        summary="A frozen backbone under the Gaussian head; one exchange per task, no training",
        needs="a pretrained backbone, or model.name=patches",
        leaves_a_site="class counts, feature sums by class, second moments of features, with patches their sums",
    ),
    "finetune": Method(summary="Federated averaging on the current task alone; the lower bound"),
    "joint": Method(summary="Every class in one task; the upper bound", needs="all images at once"),
    "ewc": Method(
        strategy="strategies.replay.ending:EndingStrategy",
        summary="Elastic Weight Consolidation: a penalty on moving the weights that mattered to the site",
    ),
    "lwf": Method(
        strategy="strategies.teacher:TeacherStrategy",
        summary="Learning without Forgetting: distillation from the last task's model, on new images",
    ),
    "fot": Method(
        summary="Federated Orthogonal Training: updates are kept out of the subspace that old inputs span",
        leaves_a_site="model weights, class counts, random sketches of each layer's inputs",
    ),
    "cfed": Method(
        summary="Some sites learn while others review the old model on public images",
        needs="unlabelled public images, in data.public",
    ),
    "target": Method(summary="TARGET: distillation on images that the server synthesises from the global model"),
    "lander": Method(
        summary="LANDER: features and synthetic images are tied to embeddings of the class names",
        needs="the extra `text`, a pretrained text encoder, class names that mean something",
        leaves_a_site="model and projector weights, class counts, the first epoch's loss",
    ),
    "dddr": Method(
        summary="DDDR: replay from a pretrained diffusion model, prompted by an embedding learnt for each class",
        needs="the extra `diffusion`, and a diffusion model at the server and at every site",
        leaves_a_site="model and projector weights, class counts, embeddings that can generate its classes",
    ),
    "mfcl": Method(summary="MFCL: the server trains a generator on the global model, and the sites draw from it"),
    "fedcil": Method(
        summary="FedCIL: an ACGAN whose discriminator is the classifier, consolidated on the server",
        leaves_a_site="model weights, class counts, GENERATORS THAT IMITATE ITS IMAGES",
    ),
    "af-fcl": Method(
        summary="AF-FCL: replay of features from a normalising flow, weighted by how well they suit the site",
        leaves_a_site="model weights, class counts, a flow that imitates its features",
    ),
    "cache": Method(
        strategy="strategies.replay.ending:EndingStrategy",
        summary="Federated averaging with a uniform sample of each site's earlier images",
        needs="each site STORES REAL IMAGES",
    ),
    "re-fed": Method(
        strategy="strategies.replay.ending:EndingStrategy",
        summary="Re-Fed: each site keeps the images with the largest gradients under a personal model",
        needs="each site STORES REAL IMAGES",
    ),
    "sr-fdil": Method(
        summary="SR-FDIL, as we read it: images are kept for being typical here and unusual elsewhere",
        needs="each site STORES REAL IMAGES",
        leaves_a_site="model weights, class counts, a GAN's discriminator, the mean score of its images",
        single_replies=True,
    ),
    "glfc": Method(
        summary="GLFC: exemplars, gradient compensation, and a teacher that the server chooses; not for domains",
        needs="each site STORES REAL IMAGES",
        leaves_a_site="model weights, class counts, gradients from which THE SERVER REBUILDS REAL IMAGES",
        single_replies=True,
    ),
    "fedweit": Method(
        summary="FedWeIT: a shared base with sparse weights for each site and task; each site has its own predictor",
        leaves_a_site="part of the base, class counts, task weights that other sites get too, its predictor",
        single_replies=True,
    ),
    "pfeddil": Method(
        summary="pFedDIL, as we read it: each site keeps a model for each kind of task, and mixes their answers",
        leaves_a_site="model weights, class counts, its predictor",
        single_replies=True,
    ),
}
METHODS = {name: _with_own_halves(name, method) for name, method in _ROWS.items()}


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
    method = find_method(values["name"])
    return method.options.parse({**method.defaults, **values}, "method.").model_dump(mode="json")
