"""Finding a backbone's weights in a file that others wrote."""

from collections import Counter
from pathlib import Path

from can_flower.config import ModelSettings
from can_flower.console import say
from can_flower.errors import InputError
from can_flower.messages import Tensors

WEIGHTS = "model.safetensors"


def given_file(model: ModelSettings) -> Path | None:
    """``model.weights`` is a file, or a folder as the hub lays it out."""
    return model.weights / WEIGHTS if model.weights and model.weights.is_dir() else model.weights


def download(repository: str, file: str, advice: str = "Give model.weights=FILE.") -> Path:
    """A file of the Hugging Face Hub. This connects only if the file is not in the cache yet."""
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


def find_prefix(weights: Tensors, network: Tensors) -> str:
    """Where a file has most of the network's tensors: at the top, or under a name such as ``module.backbone.``."""
    fitting = Counter({"": 0})
    for key, tensor in weights.items():
        for name in {key.split(".", depth)[-1] for depth in range(key.count(".") + 1)} & network.keys():
            fitting[key.removesuffix(name)] += tensor.shape == network[name].shape
    most = max(fitting.values())
    first, *others = sorted(prefix for prefix, count in fitting.items() if count == most)
    if first and others:
        raise ValueError(f"it has the network twice, under {first!r} and {others[0]!r}.")
    return first


def unused(weights: Tensors, network: Tensors, prefix: str) -> list[str]:
    """The file's tensors that the loaded network has neither by name nor, where its library renames them, by value."""
    return [
        key
        for key in sorted(weights.keys() - {prefix + name for name in network})
        if not any(each.shape == weights[key].shape and each.equal(weights[key].to(each)) for each in network.values())
    ]
