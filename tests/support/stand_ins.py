"""Tiny networks with random weights, saved as the real pretrained ones are, so that no test needs a download."""

import hashlib
import json
import string

import torch

from can_flower.config import Settings
from can_flower.models.classifier import Classifier


def text_encoder(folder):
    from transformers import BertConfig, BertModel, BertTokenizer

    folder.mkdir()
    letters = list(string.ascii_lowercase)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{each}" for each in letters)]
    (folder / "vocab.txt").write_text("\n".join(words))
    BertTokenizer.from_pretrained(folder).save_pretrained(folder)
    torch.manual_seed(0)
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    BertModel(BertConfig(vocab_size=len(words), **shape)).save_pretrained(folder)


def image_model(cache, kind, depth=1, name=None, patch_size=4):
    """A download cache that holds ``name`` or ``tiny/KIND``, whose files are links to blobs. Returns the snapshot."""
    import transformers

    torch.manual_seed(0)
    shape = {"hidden_size": 16, "num_hidden_layers": depth, "num_attention_heads": 1, "patch_size": patch_size}
    shape |= {"image_size": 4 * patch_size, "intermediate_size": 16, "initializer_range": 0.2}
    stages = {"embedding_size": 4, "hidden_sizes": [4, 8, 12, 16], "depths": [1] * 4}
    own = {"resnet": stages, "siglip": {"vision_config": shape}}.get(kind, shape)
    configuration = transformers.AutoConfig.for_model(kind, **own)
    repository = cache / f"models/{name or f'tiny/{kind}'}".replace("/", "--")
    snapshot = repository / "snapshots" / ("0" * 40)
    transformers.AutoModelForImageClassification.from_config(configuration).save_pretrained(snapshot)
    transformers.BitImageProcessor(
        size={"shortest_edge": 16}, crop_size=16, image_mean=[0.2, 0.5, 0.7], image_std=[0.5, 0.3, 0.1], resample=3
    ).save_pretrained(snapshot)
    for folder in ("blobs", "refs"):
        (repository / folder).mkdir()
    (repository / "refs/main").write_text(snapshot.name)
    for file in list(snapshot.iterdir()):
        file.symlink_to(file.rename(repository / "blobs" / hashlib.sha256(file.read_bytes()).hexdigest()))
    return snapshot


def diffusion_model(folder):
    from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTokenizer

    folder.mkdir()
    signs = [*string.ascii_lowercase, "*", "-"]
    words = ["<|startoftext|>", "<|endoftext|>", *signs, *(f"{each}</w>" for each in signs)]
    (folder / "vocab.json").write_text(json.dumps({word: index for index, word in enumerate(words)}))
    (folder / "merges.txt").write_text("#version: 0.2\n")
    torch.manual_seed(0)
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    marks = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    small = {"block_out_channels": (8,), "layers_per_block": 1, "norm_num_groups": 2}
    blocks = {"down_block_types": ("CrossAttnDownBlock2D",), "up_block_types": ("UpBlock2D",), "mid_block_type": None}
    StableDiffusionPipeline(
        vae=AutoencoderKL(mid_block_add_attention=False, **small),
        text_encoder=CLIPTextModel(CLIPTextConfig(vocab_size=len(words), max_position_embeddings=32, **shape, **marks)),
        tokenizer=CLIPTokenizer.from_pretrained(folder, model_max_length=32),
        unet=UNet2DConditionModel(sample_size=8, cross_attention_dim=8, attention_head_dim=2, **small, **blocks),
        scheduler=DDIMScheduler(steps_offset=1, clip_sample=False),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).save_pretrained(folder)


def without_head(backbone):
    """A classifier whose logits are this backbone's features."""
    model = Classifier(Settings(model={"name": "cnn"}))
    model.backbone, model.head = backbone, torch.nn.Identity()
    model.head.novelty = lambda features: features[:, 0]
    return model
