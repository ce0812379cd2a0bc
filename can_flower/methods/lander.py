"""LANDER's anchors: the embeddings of the class names, and the loss that keeps features near them."""

import json
import math
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

from can_flower.config import Section, Weight
from can_flower.errors import InputError
from can_flower.messages.exchange import Expected, Layout
from can_flower.messages.training import Train
from can_flower.models.hub import load_pretrained, require_vocabulary

ELEMENT_SIZE = 9.7 / math.sqrt(512)
"""The root mean square of the authors' table. The radius has a meaning only at this scale."""


class BoundOptions(Section):
    radius: Weight = 0.015
    """The r of the bounding loss."""
    bound_weight: Weight = 5
    """The weight of the bounding loss."""


class LanderRound(Train):
    """A round's weights, and the mean loss of its first epoch."""

    may_be_late = False

    def layout(self) -> Layout:
        return {"loss": Expected((), torch.float64)}


def bounding_loss(projected: Tensor, anchors: Tensor, radius: float) -> Tensor:
    """Return the bounding loss max(0, MSE − r), with one hinge on the whole batch's mean."""
    return (functional.mse_loss(projected.float(), anchors) - radius).relu()


def class_words(names: Sequence[str], folder: Path | None) -> list[str]:
    """Return the class names as words. ImageNet's WordNet ids are looked up in a list in the data's folder."""
    words: dict[str, str] = {}
    for name in ("words.txt", "LOC_synset_mapping.txt", "Labels.json"):
        if folder and (path := folder / name).is_file():
            try:
                text = path.read_text("utf-8-sig")
                lines = (line.split(maxsplit=1) for line in text.splitlines() if line.strip())
                words |= json.loads(text) if path.suffix == ".json" else dict(lines)
            except (ValueError, TypeError):
                raise InputError(f"{path} must be text in UTF-8 that gives each class's name and its words.") from None
    return [str(words.get(name, name)).partition(",")[0].replace("_", " ").strip() for name in names]


class TextEncoder:
    """An encoder of BERT's kind. A text's embedding is the mean over its tokens, rescaled."""

    def __init__(self, name: str) -> None:
        from transformers import AutoModel, AutoTokenizer
        from transformers.utils import logging

        logging.disable_progress_bar()
        self.model = load_pretrained(AutoModel.from_pretrained, name, "method.text_encoder", use_safetensors=True)
        self.tokenizer = load_pretrained(AutoTokenizer.from_pretrained, name, "method.text_encoder", require_vocabulary)

    @torch.no_grad()
    def embed(self, words: Sequence[str]) -> Tensor:
        """Embed a prompt for each class, one at a time, so that no embedding depends on the others' lengths."""
        tokens = (self.tokenizer(f"a photo of a {each}", return_tensors="pt", truncation=True) for each in words)
        means = torch.cat([self.model(**each).last_hidden_state.float().mean(1) for each in tokens])
        return functional.normalize(means) * ELEMENT_SIZE * math.sqrt(means.shape[1])
