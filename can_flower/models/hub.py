"""Pretrained models and their files, from this disk or else from the Hugging Face Hub."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from can_flower.config import ModelSettings
from can_flower.console import say
from can_flower.errors import InputError

WEIGHTS = "model.safetensors"


def load_pretrained(
    load: Callable[..., Any], name: str, key: str, check: Callable[[Any], object] = id, **options: Any
) -> Any:
    """Call a library's ``from_pretrained``. It connects only if no model on this disk passes ``check``."""
    with suppress(OSError, ValueError):
        loaded = load(name, local_files_only=True, **options)
        check(loaded)
        return loaded
    try:
        if not name.startswith("/"):
            say(f"Downloading {name} from huggingface.co.")
        loaded = load(name, **options)
        check(loaded)
        return loaded
    except Exception as error:  # The hub's client raises many kinds, from several libraries.
        cause = str(error).strip().partition("\n")[0]
        advice = "Give a name on huggingface.co or a folder's absolute path, with weights as safetensors."
        raise InputError(f"{key}: cannot load {name!r} ({cause[:200]}). {advice}") from None


def require_vocabulary(tokenizer: Any) -> None:
    """Raise ``ValueError`` for a tokenizer without a vocabulary, which transformers builds if files are missing."""
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise ValueError("its tokenizer has no vocabulary")


def given_file(model: ModelSettings) -> Path | None:
    """Return the file that ``model.weights`` names: itself, or the weights in a folder laid out as the hub's."""
    return model.weights / WEIGHTS if model.weights and model.weights.is_dir() else model.weights


def download(repository: str, file: str, advice: str = "Give model.weights=FILE.") -> Path:
    """Return a file of the Hugging Face Hub. This connects only if the file is not in the cache yet."""
    from huggingface_hub import hf_hub_download

    try:
        try:
            return Path(hf_hub_download(repository, file, local_files_only=True))
        except FileNotFoundError:
            say(f"Downloading {file} of {repository} from huggingface.co.")
            return Path(hf_hub_download(repository, file))
    except Exception as error:  # The hub's client raises many kinds, from several libraries.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"model.name: cannot fetch {file} of {repository} ({cause[:200]}). {advice}") from None
