"""Backbones from timm. Only a run's first server reads their weights; sites get them in messages."""

from pathlib import Path
from typing import Any, cast

import torch
from safetensors import SafetensorError
from torch import Tensor
from torch.nn import functional

from can_flower.config import TIMM, ModelSettings, Preprocessing
from can_flower.console import say
from can_flower.errors import InputError, suggestion
from can_flower.imports import require_extra
from can_flower.models.backbones import Backbone

STAGES = 4


class TimmBackbone(Backbone):
    """Takes the run's model input, and converts it to the size and normalisation that the network was trained on."""

    scale: Tensor
    offset: Tensor

    def __init__(self, model: ModelSettings, preprocessing: Preprocessing, weights: Path | None = None) -> None:
        super().__init__()
        require_extra("timm", "pretrained")
        import timm

        name = model.name.removeprefix(TIMM)
        published = _configuration(model)
        self.size = model.input_size or published.input_size[-1]
        extras: dict[str, Any] = {"img_size": self.size} if published.fixed_input_size else {}
        if weights:
            extras |= {"pretrained": True, "pretrained_cfg_overlay": {"file": str(weights)}}
        self.network: Any = timm.create_model(name, num_classes=0, **extras)
        self.width = cast(int, self.network.head_hidden_size)
        mean, deviation, theirs = (
            torch.tensor(each) for each in (preprocessing.mean, preprocessing.std, published.std)
        )
        self.register_buffer("scale", deviation / theirs)
        self.register_buffer("offset", (mean - torch.tensor(published.mean)) / theirs)

    def forward(self, images: Tensor) -> Tensor:
        return self.network(self._convert(images))

    def stage_maps(self, images: Tensor) -> list[Tensor]:
        return self.network.forward_intermediates(self._convert(images), indices=STAGES, intermediates_only=True)

    @torch.no_grad()
    def stage_widths(self) -> list[int]:
        try:
            return [maps.shape[1] for maps in self.eval().stage_maps(torch.zeros(1, 3, self.size, self.size))]
        except (AttributeError, AssertionError):
            raise InputError(f"This network shows no {STAGES} stages. Set method.descriptor=features.") from None

    def _convert(self, images: Tensor) -> Tensor:
        images = images * self.scale.view(3, 1, 1) + self.offset.view(3, 1, 1)
        if images.shape[-1] != self.size:
            images = functional.interpolate(images, (self.size, self.size), mode="bilinear")
        return images


def _configuration(model: ModelSettings) -> Any:
    import timm

    name = model.name.removeprefix(TIMM)
    try:
        if configuration := timm.get_pretrained_cfg(name):
            return configuration
    except RuntimeError:  # A known network with an unknown tag.
        pass
    raise InputError(f"model.name: timm has no {name!r}.{suggestion(name, timm.list_pretrained())}")


def pretrained_backbone(model: ModelSettings, preprocessing: Preprocessing) -> TimmBackbone:
    """With the weights in ``model.weights``, or else those on the Hugging Face Hub."""
    path = model.weights or _download(model)
    try:
        return TimmBackbone(model, preprocessing, path)
    except (OSError, RuntimeError, KeyError, SafetensorError) as error:
        raise InputError(f"{path} does not hold weights for {model.name}: {str(error)[:200]}") from None


def _download(model: ModelSettings) -> Path:
    from huggingface_hub import hf_hub_download

    repository = _configuration(model).hf_hub_id
    try:
        if not repository:
            raise LookupError("timm names no place for them")
        try:
            return Path(hf_hub_download(repository, "model.safetensors", local_files_only=True))
        except FileNotFoundError:
            say(f"Downloading {repository} from huggingface.co.")
            return Path(hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # The hub's client raises many kinds, from several libraries.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"Cannot fetch the weights of {model.name} ({cause}). Give model.weights=FILE.") from None
