"""Backbones from timm: ``model.name=timm/NAME``."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from can_flower.config import TIMM, ModelSettings, Preprocessing, Published
from can_flower.errors import InputError, suggestion
from can_flower.imports import require_extra
from can_flower.models.external import STAGES, ExternalBackbone
from can_flower.models.hub import Repository
from can_flower.models.tokens import chosen_layers, token_features


class TimmBackbone(ExternalBackbone):
    """A network of timm, without its classifier."""

    remedy = "Install the release of timm that the run began with."

    def __init__(self, model: ModelSettings, preprocessing: Preprocessing) -> None:
        super().__init__(model, preprocessing, model.record or _registered(model))
        if not model.published:  # Runs that were stored without this record were all scaled in one way.
            self.interpolation, self.antialias = "bilinear", False
        self.network = self._create().requires_grad_()
        self.width = self.network.head_hidden_size

    @staticmethod
    def look_up(model: ModelSettings) -> Published:
        """Return what timm's registry says of the network, and the revision of its published weights."""
        revision = None if model.weights else _repository(model).weights().parent.name
        return _registered(model).model_copy(update={"revision": revision})

    def forward(self, images: Tensor) -> Tensor:
        return self.network(self.convert(images))

    def stage_maps(self, images: Tensor) -> list[Tensor]:
        return self.network.forward_intermediates(self.convert(images), indices=STAGES, intermediates_only=True)

    def layer_features(self, images: Tensor) -> list[Tensor]:
        side, _ = self.network.patch_embed.grid_size
        options = {"indices": chosen_layers(len(self.network.blocks)), "return_prefix_tokens": True}
        last, layers = self.network.forward_intermediates(self.convert(images), output_fmt="NLC", **options)
        tokens = [torch.cat(each[::-1], dim=1) if isinstance(each, tuple) else each for each in layers]
        return token_features(self.network.forward_head(last), tokens, side)

    def download_weights(self) -> Path:
        return _repository(self.settings)._replace(revision=self.published.revision).weights()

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


def _registered(model: ModelSettings) -> Published:
    """Read the network's input size and normalisation from timm's registry."""
    theirs = _configuration(model)
    return Published(
        size=theirs.input_size[-1],
        mean=theirs.mean,
        std=theirs.std,
        interpolation="bilinear" if theirs.interpolation == "bilinear" else "bicubic",
    )


def _repository(model: ModelSettings) -> Repository:
    if name := _configuration(model).hf_hub_id:
        return Repository(name)
    raise InputError(f"timm names no place for the weights of {model.name}. Give model.weights=FILE.")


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
