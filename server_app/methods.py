"""The one table of methods. Their code is imported only when one is used."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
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
    advice: str = ""
    """Said at the end of a run."""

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


METHODS = {
    "can": Method(
        strategy="strategies.methods.can:CanStrategy",
        learner="client_app.learners.methods.can:CanLearner",
        summary="Clients As Navigators: synthetic replay guided by experts, with a budget for each site",
        needs="each site's own model on the server",
        leaves_a_site="model weights, class counts, accuracy by class, forgetting weights",
        advice="That was the paper's method. For one that usually forgets less, run with method.name=can-plus.",
    ),
    "can-plus": Method(
        strategy="strategies.methods.can:CanPlusStrategy",
        learner="client_app.learners.methods.can:CanLearner",
        summary="CAN under a Gaussian head that follows the features' drift; the best choice from scratch",
        needs="each site's own model on the server",
        leaves_a_site="what can sends, feature sums by class, second moments of features",
    ),
    "closed-form": Method(
        strategy="strategies.methods.closed_form:ClosedFormStrategy",
        summary="A frozen backbone under the Gaussian head; one exchange per task, no training",
        needs="a pretrained backbone",
        leaves_a_site="class counts, feature sums by class, second moments of features",
    ),
    "finetune": Method(summary="Federated averaging on the current task alone; the lower bound"),
    "joint": Method(
        strategy="strategies.methods.joint:JointStrategy",
        summary="Every class in one task; the upper bound",
        needs="all images at once",
    ),
    "ewc": Method(
        strategy="strategies.parts.ending:EndingStrategy",
        learner="client_app.learners.methods.ewc:EwcLearner",
        summary="Elastic Weight Consolidation: a penalty on moving the weights that mattered to the site",
    ),
    "lwf": Method(
        strategy="strategies.teacher:TeacherStrategy",
        learner="client_app.learners.methods.lwf:LwfLearner",
        summary="Learning without Forgetting: distillation from the last task's model, on new images",
    ),
    "fot": Method(
        strategy="strategies.methods.fot:FotStrategy",
        learner="client_app.learners.methods.fot:FotLearner",
        summary="Federated Orthogonal Training: updates are kept out of the subspace that old inputs span",
        leaves_a_site="model weights, class counts, random sketches of each layer's inputs",
    ),
    "cfed": Method(
        strategy="strategies.methods.cfed:CfedStrategy",
        learner="client_app.learners.methods.cfed:CfedLearner",
        summary="Some sites learn while others review the old model on public images",
        needs="unlabelled public images, in data.public",
    ),
    "target": Method(
        strategy="strategies.methods.target:TargetStrategy",
        learner="client_app.learners.methods.target:TargetLearner",
        summary="TARGET: distillation on images that the server synthesises from the global model",
    ),
    "lander": Method(
        strategy="strategies.methods.lander:LanderStrategy",
        learner="client_app.learners.methods.lander:LanderLearner",
        summary="LANDER: features and synthetic images are tied to embeddings of the class names",
        needs="the extra `text`, a pretrained text encoder, class names that mean something",
        leaves_a_site="model and projector weights, class counts, the first epoch's loss",
    ),
    "dddr": Method(
        strategy="strategies.methods.dddr:DddrStrategy",
        learner="client_app.learners.methods.dddr:DddrLearner",
        summary="DDDR: replay from a pretrained diffusion model, prompted by an embedding learnt for each class",
        needs="the extra `diffusion`, and a diffusion model at the server and at every site",
        leaves_a_site="model and projector weights, class counts, embeddings that can generate its classes",
    ),
    "mfcl": Method(
        strategy="strategies.methods.mfcl:MfclStrategy",
        learner="client_app.learners.methods.mfcl:MfclLearner",
        summary="MFCL: the server trains a generator on the global model, and the sites draw from it",
    ),
    "fedcil": Method(
        strategy="strategies.methods.fedcil:FedcilStrategy",
        learner="client_app.learners.methods.fedcil:FedcilLearner",
        summary="FedCIL: an ACGAN whose discriminator is the classifier, consolidated on the server",
        leaves_a_site="model weights, class counts, GENERATORS THAT IMITATE ITS IMAGES",
    ),
    "af-fcl": Method(
        strategy="strategies.methods.af_fcl:AfFclStrategy",
        learner="client_app.learners.methods.af_fcl:AfFclLearner",
        summary="AF-FCL: replay of features from a normalising flow, weighted by how well they suit the site",
        leaves_a_site="model weights, class counts, a flow that imitates its features",
    ),
    "cache": Method(
        strategy="strategies.parts.ending:EndingStrategy",
        learner="client_app.learners.methods.cache:CacheLearner",
        summary="Federated averaging with a uniform sample of each site's earlier images",
        needs="each site STORES REAL IMAGES",
    ),
    "re-fed": Method(
        strategy="strategies.parts.ending:EndingStrategy",
        learner="client_app.learners.methods.re_fed:ReFedLearner",
        summary="Re-Fed: each site keeps the images with the largest gradients under a personal model",
        needs="each site STORES REAL IMAGES",
    ),
    "sr-fdil": Method(
        strategy="strategies.methods.sr_fdil:SrFdilStrategy",
        learner="client_app.learners.methods.sr_fdil:SrFdilLearner",
        summary="SR-FDIL, as we read it: images are kept for being typical here and unusual elsewhere",
        needs="each site STORES REAL IMAGES",
        leaves_a_site="model weights, class counts, a GAN's discriminator, the mean score of its images",
    ),
    "glfc": Method(
        strategy="strategies.methods.glfc:GlfcStrategy",
        learner="client_app.learners.methods.glfc:GlfcLearner",
        summary="GLFC: exemplars, gradient compensation, and a teacher that the server chooses; not for domains",
        needs="each site STORES REAL IMAGES",
        leaves_a_site="model weights, class counts, gradients from which THE SERVER REBUILDS REAL IMAGES",
    ),
    "fedweit": Method(
        strategy="strategies.methods.fedweit:FedweitStrategy",
        learner="client_app.learners.methods.fedweit:FedweitLearner",
        summary="FedWeIT: a shared base with sparse weights for each site and task; each site has its own predictor",
        leaves_a_site="part of the base, class counts, task weights that other sites get too, its predictor",
    ),
    "pfeddil": Method(
        strategy="strategies.parts.committees:CommitteeStrategy",
        learner="client_app.learners.methods.pfeddil:PfeddilLearner",
        summary="pFedDIL, as we read it: each site keeps a model for each kind of task, and mixes their answers",
        leaves_a_site="model weights, class counts, its predictor",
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
