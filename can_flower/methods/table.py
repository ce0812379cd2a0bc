"""The table of methods, from which the server and the sites both learn what a run may exchange."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib.util import find_spec
from typing import Any, TypeGuard

from pydantic import create_model

from can_flower.config import Fixed, Section, Settings
from can_flower.defence.exchanges import LabelsAgainstHead, LabelSums, OwnLabelCheck
from can_flower.errors import InputError, suggestion
from can_flower.head.amendments import Admitted, Amendment, Backlog, CorrectionCounts, OwnAmendment, Rebuild
from can_flower.head.exchanges import (
    ActiveFeatures,
    LabelCheck,
    Moments,
    NoisyMoments,
    OwnMoments,
    PatchClusters,
    PatchMoments,
    UsableImages,
)
from can_flower.imports import import_object
from can_flower.messages.adaptation import Adaptation
from can_flower.messages.census import ClassCounts, Unmask
from can_flower.messages.exchange import Exchange, Reveals
from can_flower.messages.reports import (
    Close,
    Confidence,
    Describe,
    DescribeClasses,
    DescribePublicly,
    HeldOutCounts,
    Hits,
    ImageTotal,
)
from can_flower.messages.training import End, GatedPredictor, OwnPredictor, Train
from can_flower.methods import can, cfed, dddr, fedcil, fedweit, fot, glfc, lander, sr_fdil

SHARED_EXCHANGES: tuple[type[Exchange], ...] = (
    *(Describe, DescribeClasses, DescribePublicly, ImageTotal, Close, Hits, Confidence),
    *(ClassCounts, ActiveFeatures, HeldOutCounts, Unmask, LabelSums, OwnLabelCheck, LabelsAgainstHead),
    *(UsableImages, PatchMoments, PatchClusters, Moments, OwnMoments, NoisyMoments),
    *(Backlog, CorrectionCounts, Admitted, Amendment, OwnAmendment, Rebuild),
)
"""Those that the settings can bring into a run of any method."""

DEFAULT_METHOD = "can"


@dataclass(frozen=True, kw_only=True)
class Declaration:
    """A method's two halves, each a class or its ``module:name``, and what they exchange and need."""

    strategy: type | str = "strategies.continual:ContinualStrategy"
    learner: type | str = "client_app.learners.base:Learner"
    round: type[Train] | None = Train
    """The exchange of its rounds, or ``None`` if it trains nothing."""
    exchanges: Sequence[type[Exchange]] = ()
    """Its other exchanges."""
    refuses: Mapping[str, str] = field(default_factory=dict, hash=False)
    """The settings that must be off, each with the reason."""
    graphs: bool = False
    """Whether its steps can be recorded as CUDA graphs."""
    defaults: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Of options, where they differ from those that the halves declare."""
    summary: str = ""
    needs: str = "nothing"
    leaves_a_site: str = "model weights, class counts"
    advice: str = ""
    """Said at the end of a run."""

    @property
    def strategy_class(self) -> Any:
        return import_object(self.strategy) if isinstance(self.strategy, str) else self.strategy

    @property
    def learner_class(self) -> Any:
        return import_object(self.learner) if isinstance(self.learner, str) else self.learner

    @cached_property
    def options(self) -> type[Section]:
        """The settings under ``method``: those of both halves."""
        halves = (self.strategy_class.Options, self.learner_class.Options)
        return create_model("Options", __base__=halves, name=(Fixed[str], ...))

    @property
    def own_exchanges(self) -> list[type[Exchange]]:
        """The exchanges that its learner answers."""
        return [self.round, *self.exchanges] if self.round else [*self.exchanges]

    @property
    def all_exchanges(self) -> list[type[Exchange]]:
        """The exchanges that a run of it can have, under any settings."""
        return [*self.own_exchanges, *SHARED_EXCHANGES, LabelCheck if self.round else Adaptation]

    def exchanges_under(self, settings: Settings) -> dict[type[Exchange], str]:
        """Return the only exchanges that a run with these settings may have, each with the setting that needs it."""
        return {exchange: setting for exchange in self.all_exchanges if (setting := exchange.needed_by(settings))}

    @property
    def reveals(self) -> Reveals:
        """The most that its own exchanges show of a site's images."""
        return max((exchange.reveals for exchange in self.own_exchanges), default=Reveals.NOTHING)

    @cached_property
    def digest(self) -> str:
        """A hash of what its exchanges declare, by which a site knows that it has the server's method."""
        terms = [
            [each.name, each.kind, each.combine, each.reveals, sorted(each.model_fields)] for each in self.all_exchanges
        ]
        return hashlib.sha256(json.dumps(terms).encode()).hexdigest()[:16]


def is_own_method(name: object) -> TypeGuard[str]:
    """Return whether a method's name is the address of code."""
    return isinstance(name, str) and ":" in name


def find_method(name: object) -> Declaration:
    """Return a method of the table, or import a user's own from ``module:NAME`` or ``file.py:NAME``."""
    if is_own_method(name):
        method = import_object(name)
        if not isinstance(method, Declaration):
            raise InputError(f"method.name: {name!r} is not a server_app.methods.Method.")
        return method
    if not isinstance(name, str) or name not in METHODS:
        raise InputError(f"method.name: there is no method {name!r}.{suggestion(str(name), METHODS)}")
    return METHODS[name]


def method_of(settings: Settings) -> Declaration:
    """Return the method that the settings name."""
    return find_method(settings.method.get("name"))


def _with_own_halves(name: str, method: Declaration) -> Declaration:
    """Give ``re-fed`` the halves ``ReFedStrategy`` and ``ReFedLearner``, where there is a file ``re_fed.py``."""
    module = name.replace("-", "_")
    title = name.title().replace("-", "")
    homes = {"strategy": f"strategies.methods.{module}", "learner": f"client_app.learners.methods.{module}"}
    own: dict[str, Any] = {half: f"{home}:{title}{half.title()}" for half, home in homes.items() if find_spec(home)}
    return replace(method, **own)


_CAN = Declaration(
    strategy="strategies.methods.can:CanStrategy",
    learner="client_app.learners.methods.can:CanLearner",
    exchanges=(can.Profile, can.LocalModel, can.Expertise),
    graphs=True,
    needs="each site's own model on the server",
)
_WITH_END = Declaration(strategy="strategies.teacher:EndingStrategy", exchanges=(End,))
_STORES_IMAGES = "each site STORES REAL IMAGES"

_ROWS = {
    "can": replace(
        _CAN,
        summary="Clients As Navigators: synthetic replay guided by experts, with a budget for each site",
        leaves_a_site="model weights, class counts, accuracy by class, forgetting weights",
        advice="That was the paper's method. For one that usually forgets less, run with method.name=can-plus.",
    ),
    "can-plus": replace(
        _CAN,
        defaults={"head": "gaussian", "descriptor": "stages", "mirror": True, "shrinkage": 0.02},
        summary="CAN under a Gaussian head that follows the features' drift; the best choice from scratch",
        leaves_a_site="what can sends, feature sums by class, second moments of features",
    ),
    "closed-form": Declaration(
        round=None,
        summary="A frozen backbone under the Gaussian head; one exchange per task, no training",
        needs="a pretrained backbone, or model.name=patches",
        leaves_a_site="class counts, feature sums by class, second moments of features, with patches their sums",
    ),
    "finetune": Declaration(summary="Federated averaging on the current task alone; the lower bound"),
    "joint": Declaration(summary="Every class in one task; the upper bound", needs="all images at once"),
    "ewc": replace(
        _WITH_END,
        summary="Elastic Weight Consolidation: a penalty on moving the weights that mattered to the site",
    ),
    "lwf": Declaration(
        strategy="strategies.teacher:TeacherStrategy",
        summary="Learning without Forgetting: distillation from the last task's model, on new images",
    ),
    "fot": Declaration(
        exchanges=(fot.InputSketch,),
        refuses={"model.frozen": "fot protects the backbone's layers, and with model.frozen there is none to train."},
        summary="Federated Orthogonal Training: updates are kept out of the subspace that old inputs span",
        leaves_a_site="model weights, class counts, random sketches of each layer's inputs",
    ),
    "cfed": Declaration(
        round=cfed.CfedRound,
        summary="Some sites learn while others review the old model on public images",
        needs="unlabelled public images, in data.public",
    ),
    "target": Declaration(summary="TARGET: distillation on images that the server synthesises from the global model"),
    "lander": Declaration(
        round=lander.LanderRound,
        summary="LANDER: features and synthetic images are tied to embeddings of the class names",
        needs="a pretrained text encoder, class names that mean something",
        leaves_a_site="model and projector weights, class counts, the first epoch's loss",
    ),
    "dddr": Declaration(
        exchanges=(dddr.Embeddings,),
        summary="DDDR: replay from a pretrained diffusion model, prompted by an embedding learnt for each class",
        needs="the extra `diffusion`, and a diffusion model at the server and at every site",
        leaves_a_site="model and projector weights, class counts, embeddings that can generate its classes",
    ),
    "mfcl": Declaration(summary="MFCL: the server trains a generator on the global model, and the sites draw from it"),
    "fedcil": Declaration(
        round=fedcil.FedcilRound,
        summary="FedCIL: an ACGAN whose discriminator is the classifier, consolidated on the server",
        leaves_a_site="model weights, class counts, GENERATORS THAT IMITATE ITS IMAGES",
    ),
    "af-fcl": Declaration(
        refuses={"model.frozen": "af-fcl trains layers between the backbone and the head, which model.frozen stops."},
        summary="AF-FCL: replay of features from a normalising flow, weighted by how well they suit the site",
        leaves_a_site="model weights, class counts, a flow that imitates its features",
    ),
    "cache": replace(
        _WITH_END,
        summary="Federated averaging with a uniform sample of each site's earlier images",
        needs=_STORES_IMAGES,
    ),
    "re-fed": replace(
        _WITH_END,
        summary="Re-Fed: each site keeps the images with the largest gradients under a personal model",
        needs=_STORES_IMAGES,
    ),
    "sr-fdil": Declaration(
        exchanges=(sr_fdil.Importance, sr_fdil.Gan, End),
        summary="SR-FDIL, as we read it: images are kept for being typical here and unusual elsewhere",
        needs=_STORES_IMAGES,
        leaves_a_site="model weights, class counts, a GAN's discriminator, the mean score of its images",
    ),
    "glfc": Declaration(
        exchanges=(glfc.Prototypes, End),
        refuses={"data.domains": "glfc acts only when new classes arrive, so it cannot learn domains. Use `cache`."},
        summary="GLFC: exemplars, gradient compensation, and a teacher that the server chooses; not for domains",
        needs=_STORES_IMAGES,
        leaves_a_site="model weights, class counts, gradients from which THE SERVER REBUILDS REAL IMAGES",
    ),
    "fedweit": Declaration(
        round=fedweit.FedweitRound,
        exchanges=(fedweit.Adaptives, OwnPredictor),
        refuses={"model.frozen": "fedweit decomposes the backbone's weights, and with model.frozen none is trained."},
        summary="FedWeIT: a shared base with sparse weights for each site and task; each site has its own predictor",
        leaves_a_site="part of the base, class counts, task weights that other sites get too, its predictor",
    ),
    "pfeddil": Declaration(
        exchanges=(End, GatedPredictor),
        summary="pFedDIL, as we read it: each site keeps a model for each kind of task, and mixes their answers",
        leaves_a_site="model weights, class counts, its predictor",
    ),
}
METHODS = {name: _with_own_halves(name, method) for name, method in _ROWS.items()}
