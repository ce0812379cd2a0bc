"""Backbones from transformers: ``model.name=hf/ORG/NAME``."""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL.Image import Resampling
from torch import Tensor, nn

from can_flower.config import HUGGING_FACE, ModelSettings, Preprocessing, Published
from can_flower.errors import InputError
from can_flower.models.external import STAGES, ExternalBackbone
from can_flower.models.hub import CONFIGURATION, Repository, given_file
from can_flower.models.tokens import chosen_layers, token_features

NETWORKS = {
    "bit": "BitModel",
    "clip_vision_model": "CLIPVisionModel",
    "convnext": "ConvNextModel",
    "convnextv2": "ConvNextV2Model",
    "deit": "DeiTModel",
    "dinov2": "Dinov2Model",
    "dinov2_with_registers": "Dinov2WithRegistersModel",
    "dinov3_vit": "DINOv3ViTModel",
    "mobilenet_v2": "MobileNetV2Model",
    "regnet": "RegNetModel",
    "resnet": "ResNetModel",
    "siglip_vision_model": "SiglipVisionModel",
    "swin": "SwinModel",
    "vit": "ViTModel",
}
"""The supported networks, by ``model_type``. The list is closed, since others may load code that they name."""
CLASS_TOKEN = ("deit", "vit")
"""Their classifiers read the class token, and their files have no weights for the pooling layer."""
FIXED_POSITIONS = (*CLASS_TOKEN, "clip_vision_model", "siglip_vision_model")
"""They take another size than their own only when asked to."""
WITH_TOKENS = (*FIXED_POSITIONS, "dinov2", "dinov2_with_registers", "dinov3_vit")
"""Each of their layers gives one square grid of tokens."""
DESCRIPTIONS = (CONFIGURATION, "preprocessor_config.json")


class TransformersBackbone(ExternalBackbone):
    """A network of transformers. It is built from ``model.published``, so no site or predictor asks the hub."""

    in_bfloat16 = False

    def __init__(self, model: ModelSettings, preprocessing: Preprocessing) -> None:
        super().__init__(model, preprocessing, model.record or self.look_up(model))
        _import_transformers()
        from transformers.initialization import no_init_weights

        try:
            values = json.loads(self.published.configuration)
            kind, self.configuration = _architecture(values)
            self.build_options = {"add_pooling_layer": False} if values["model_type"] in CLASS_TOKEN else {}
            self.call_options = {"interpolate_pos_encoding": True} if values["model_type"] in FIXED_POSITIONS else {}
            with no_init_weights():  # They are always loaded, and drawing them takes seconds.
                self.network = kind(self.configuration, **self.build_options).eval()
            with torch.no_grad():
                self.width = self(torch.zeros(1, 3, self.size, self.size)).shape[1]
        except Exception as error:  # A configuration can fail in any way that the network's code can.
            raise InputError(f"model.name: {model.name} fails at input size {self.size}: {error}") from None
        for layer in [module for module in self.network.modules() if isinstance(module, nn.MultiheadAttention)]:
            layer.register_forward_pre_hook(_tokens_first)
        self.network.train()
        self.remedy = f"Install transformers {values.get('transformers_version')}, which the run began with."

    @staticmethod
    def look_up(model: ModelSettings) -> Published:
        """Read the network's configuration and preprocessing from its published files."""
        transformers = _import_transformers()
        folder = _folder(model)
        try:
            values = json.loads((folder / CONFIGURATION).read_bytes())
            if values["model_type"] in ("clip", "siglip"):
                values = values["vision_config"] | {"model_type": f"{values['model_type']}_vision_model"}
            _, configuration = _architecture(values)
            processor = transformers.AutoImageProcessor.from_pretrained(folder, trust_remote_code=False)
            size = processor.crop_size if processor.do_center_crop else processor.size
            mean, deviation = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
            white = 255 * (processor.rescale_factor if processor.do_rescale else 1)
            return Published(
                size=size.get("height") or size["shortest_edge"],
                mean=(np.full(3, mean) / white).tolist(),
                std=(np.full(3, deviation) / white).tolist(),
                interpolation="bilinear" if processor.resample == Resampling.BILINEAR else "bicubic",
                configuration=json.dumps(configuration.to_dict()),
                revision=None if model.weights else folder.name,
            )
        except Exception as error:  # transformers raises many kinds, from several libraries.
            cause = " ".join(f"{type(error).__name__}: {error}".split())[:400]
            raise InputError(f"model.name: cannot use {model.name} as {folder} describes it. {cause}") from None

    def forward(self, images: Tensor) -> Tensor:
        return _pooled(self._call(images))

    def layer_features(self, images: Tensor) -> list[Tensor]:
        if self.configuration.model_type not in WITH_TOKENS:
            raise NotImplementedError
        output = self._call(images, output_hidden_states=True)
        layers = output.hidden_states[1:]
        chosen = [layers[index] for index in chosen_layers(len(layers))]
        return token_features(_pooled(output), chosen, self.size // self.configuration.patch_size)

    def infer_in_bfloat16(self) -> None:
        """Round the linear layers once, which autocast would do again for every batch. It cannot be undone."""
        self.in_bfloat16 = True
        for layer in [module for module in self.network.modules() if isinstance(module, nn.Linear)]:
            layer.bfloat16()

    def stage_maps(self, images: Tensor) -> list[Tensor]:
        return [maps.float() for maps in self._call(images, output_hidden_states=True).hidden_states[-STAGES:]]

    def _call(self, images: Tensor, **options: bool) -> Any:
        images = self.convert(images)
        with torch.autocast(images.device.type, torch.bfloat16) if self.in_bfloat16 else nullcontext():
            return self.network(images, **self.call_options, **options)

    def download_weights(self) -> Path:
        return _repository(self.settings)._replace(revision=self.published.revision).weights()

    def adopt(self, weights: dict[str, Tensor]) -> None:
        loaded, report = type(self.network).from_pretrained(
            None,
            config=self.configuration,
            state_dict=weights,
            dtype=torch.float32,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **self.build_options,
        )
        if lacking := {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}:
            raise ValueError(f"{min(lacking)} is missing or has another shape.")
        super().adopt(loaded.state_dict())


def _pooled(output: Any) -> Tensor:
    features = output.last_hidden_state[:, 0] if output.pooler_output is None else output.pooler_output
    return features.flatten(1).float()


def _tokens_first(attention: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Lay out the input of SigLIP's pooling by tokens. Otherwise torch copies its weights once for each token."""
    return tuple(each.transpose(0, 1).contiguous().transpose(0, 1) for each in inputs)


def _repository(model: ModelSettings) -> Repository:
    return Repository(*model.name.removeprefix(HUGGING_FACE).split("@"))


def _import_transformers() -> Any:
    import transformers

    transformers.logging.set_verbosity_error()  # Or it reports the authors' head, which we leave out.
    transformers.logging.disable_progress_bar()
    return transformers


def _architecture(values: dict[str, Any]) -> tuple[Any, Any]:
    """Return the network's class and configuration, without the keys that all models share: those can name code."""
    import transformers

    if values["model_type"] not in NETWORKS:
        raise ValueError(f"its model_type is {values['model_type']!r}, not one of {', '.join(NETWORKS)}.")
    kind = getattr(transformers, NETWORKS[values["model_type"]])
    keys = kind.config_class().to_dict().keys() - transformers.PreTrainedConfig().to_dict().keys()
    return kind, kind.config_class(**{key: values[key] for key in keys & values.keys()})


def _folder(model: ModelSettings) -> Path:
    """Find the network's descriptions: beside ``model.weights``, beside a cache's link to it, or on the hub."""
    repository = _repository(model)
    if weights := given_file(model):
        cache = weights.parent.parent.parent  # A blob is models--ORG--NAME/blobs/HASH, or blobs/HA/HASH if shared.
        snapshots = cache.glob(f"models--{repository.name.replace('/', '--')}/snapshots/*/*")
        links = [each for each in snapshots if each.resolve() == weights]
        for file in (weights, *sorted(links)):
            if all(file.with_name(name).is_file() for name in DESCRIPTIONS):
                return file.parent
    revision = repository.file(CONFIGURATION).parent.name
    return repository._replace(revision=revision).file(DESCRIPTIONS[1]).parent
