"""Several backbones that predict together: a site's own predictor in FedWeIT and pFedDIL."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from can_flower.config import Settings
from can_flower.evaluation.calibration import Calibration
from can_flower.messages import Tensors, prefixed, under
from can_flower.models.classifier import Classifier, LinearHead
from can_flower.models.descriptor import DescriptorOptions

UNKNOWN = -1e4
"""The logit of a class that a member has never learnt."""


def log_gate_weights(gate_logits: Tensor) -> Tensor:
    """Return the log of a_j / Σ a_i for each row, where a is the sigmoid of a gate (survey, Eq. 26)."""
    return functional.logsigmoid(gate_logits).log_softmax(1)


class SideBySide(nn.ModuleList):
    """Several backbones whose features are concatenated."""

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([member(images) for member in self], dim=1)


class Mixture(LinearHead):
    """A head that mixes the members' probabilities by their gates, and gives the log of the mixture.

    A member's rows are its classes, then its gate.
    """

    def forward(self, features: Tensor) -> Tensor:
        width = self.weight.shape[1]
        members = features.shape[1] // width
        features = features.unflatten(1, (members, width))
        weight = self.weight.unflatten(0, (members, -1))
        by_member = torch.einsum("imw,mcw->imc", features, weight) + self.bias.unflatten(0, (members, -1))
        return (log_gate_weights(by_member[..., -1])[..., None] + by_member[..., :-1].log_softmax(2)).logsumexp(1)

    def novelty(self, features: Tensor) -> Tensor:
        """Return one less the top probability, since no one direction stands for a class here."""
        return 1 - self(features).amax(1).exp()


class Committee(Classifier):
    """The members' features side by side, under one linear head, or under a mixture if ``gated``."""

    def __init__(self, settings: Settings, members: int, gated: bool) -> None:
        super().__init__(settings)
        self.members, self.gated = members, gated
        others = (Classifier(settings).backbone for _ in range(members - 1))
        self.backbone = SideBySide([self.backbone, *others])  # type: ignore[assignment]
        self.head = Mixture(self.width) if gated else LinearHead(members * self.width)
        self.width *= members

    @property
    def blueprint(self) -> dict[str, Any]:
        return super().blueprint | {"committee": {"members": self.members, "gated": self.gated}}


def assemble(settings: Settings, blueprint: Mapping[str, Any], weights: Mapping[str, Tensor]) -> Classifier:
    """Build a model from its blueprint and weights, without drawing from the global random generator."""
    with torch.random.fork_rng(devices=[]):
        if committee := blueprint.get("committee"):
            model: Classifier = Committee(settings, **committee)
        else:
            descriptor = blueprint.get("descriptor")
            model = Classifier(settings, DescriptorOptions.pick(descriptor) if descriptor else None)
    if calibration := blueprint.get("calibration"):
        model.calibration = Calibration(**calibration)
    return model.load(weights)


def committee_weights(models: Sequence[Tensors], weight: Tensor, bias: Tensor) -> Tensors:
    """Return the weights of a committee of these models' backbones, under this head."""
    tensors = {"head.weight": weight, "head.bias": bias}
    for index, model in enumerate(models):
        tensors |= prefixed(f"backbone.{index}.", under("backbone.", model))
    return tensors
