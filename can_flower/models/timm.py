"""Backbones from timm: ``model.name=timm/NAME``."""

from pathlib import Path
from typing import Any

from torch import Tensor

from can_flower.config import TIMM, ModelSettings, Preprocessing, Published
from can_flower.errors import InputError, suggestion
from can_flower.imports import require_extra
from can_flower.models.external import STAGES, ExternalBackbone
from can_flower.models.hub import WEIGHTS, download


class TimmBackbone(ExternalBackbone):
    """A network of timm, without its classifier."""

    remedy = "Install the release of timm that the run began with."

    def __init__(self, model: ModelSettings, preprocessing: Preprocessing) -> None:
        super().__init__(model, preprocessing, model.published or self.look_up(model))
        if not model.published:  # Runs that were stored without this record were all scaled in one way.
            self.interpolation, self.antialias = "bilinear", False
        self.network = self._create().requires_grad_()
        self.width = self.network.head_hidden_size

    @staticmethod
    def look_up(model: ModelSettings) -> Published:
        """Read the network's input size and normalisation from timm's registry."""
        theirs = _configuration(model)
        return Published(
            size=theirs.input_size[-1],
            mean=theirs.mean,
            std=theirs.std,
            interpolation="bilinear" if theirs.interpolation == "bilinear" else "bicubic",
        )

    def forward(self, images: Tensor) -> Tensor:
        return self.network(self.convert(images))

    def stage_maps(self, images: Tensor) -> list[Tensor]:
        return self.network.forward_intermediates(self.convert(images), indices=STAGES, intermediates_only=True)

    def download_weights(self) -> Path:
        if repository := _configuration(self.settings).hf_hub_id:
            return download(repository, WEIGHTS)
        raise InputError(f"timm names no place for the weights of {self.settings.name}. Give model.weights=FILE.")

    def adopt(self, weights: dict[str, Tensor]) -> None:
        """Load the weights through timm. It silently leaves missing ones at random, so two builds are compared."""
        first, second = (
            self._create(pretrained=True, pretrained_cfg_overlay={"state_dict": dict(weights)}).state_dict()
            for _ in range(2)
        )
        if lacking := [name for name in first if not first[name].equal(second[name])]:
            raise ValueError(f"it lacks {lacking[0]}.")
        super().adopt(first)

    def _create(self, **options: Any) -> Any:
        import timm

        if _configuration(self.settings).fixed_input_size:
            options["img_size"] = self.size
        return timm.create_model(self.settings.name.removeprefix(TIMM), num_classes=0, **options)


def _configuration(model: ModelSettings) -> Any:
    require_extra("timm", "pretrained")
    import timm

    name = model.name.removeprefix(TIMM)
    try:
        if configuration := timm.get_pretrained_cfg(name):
            return configuration
    except RuntimeError:  # A known network with an unknown tag.
        pass
    raise InputError(f"model.name: timm has no {name!r}.{suggestion(name, timm.list_pretrained())}")
