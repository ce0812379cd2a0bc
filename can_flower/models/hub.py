"""Pretrained models and their files, from this disk or else from the Hugging Face Hub."""

import json
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from safetensors.torch import load_file

from can_flower.config import ModelSettings
from can_flower.console import say
from can_flower.errors import InputError
from can_flower.messages import Tensors

WEIGHTS = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
CONFIGURATION = "config.json"
HUB_SECONDS = 10
REMEDIES = (
    "Without the hub, give model.weights=FOLDER with a copy of the model's files, "
    "or use the preset `patches`, which needs no download."
)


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
    if not (model.weights and model.weights.is_dir()):
        return model.weights
    return model.weights / (SHARD_INDEX if (model.weights / SHARD_INDEX).exists() else WEIGHTS)


def read_weights(path: Path) -> Tensors:
    """Read a safetensors file of any name, or all the shards that an index lists."""
    files = [path.with_name(name) for name in _shards(path)] if path.name == SHARD_INDEX else [path]
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


class Repository(NamedTuple):
    """A model on the hub, at one revision or else at its newest. It connects only for a file that is not on disk."""

    name: str
    revision: str | None = None

    def file(self, name: str) -> Path:
        """Return one of the model's files. Its folder is named after the revision."""
        if found := self._cached(name) or self._downloaded(name):
            return found
        raise InputError(f"model.name: {self.name} has no {name} on huggingface.co. {REMEDIES}")

    def weights(self) -> Path:
        """Return the file of the weights, or the index of their shards, which then lie beside it."""
        found = self._cached(WEIGHTS) or self._cached(SHARD_INDEX)
        if not (found := found or self._downloaded(WEIGHTS) or self._downloaded(SHARD_INDEX)):
            raise InputError(f"model.name: {self.name} has no weights as safetensors, and pickles are not read.")
        for shard in _shards(found) if found.name == SHARD_INDEX else ():
            self._replace(revision=found.parent.name).file(shard)
        return found

    def _cached(self, name: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        found = try_to_load_from_cache(self.name, name, revision=self.revision)
        return Path(found) if isinstance(found, str) else None

    def _downloaded(self, name: str) -> Path | None:
        """Fetch a file, or return ``None`` if the model has none of that name."""
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url

        say(f"Downloading {name} of {self.name} from huggingface.co.")
        try:
            # A download tries again for minutes, so one short request first shows whether the hub answers.
            get_hf_file_metadata(hf_hub_url(self.name, CONFIGURATION, revision=self.revision), timeout=HUB_SECONDS)
            return Path(hf_hub_download(self.name, name, revision=self.revision))
        except errors.RemoteEntryNotFoundError:
            return None
        except errors.GatedRepoError:
            cause = f"It is gated: accept its terms at huggingface.co/{self.name}, and set HF_TOKEN to your token"
        except errors.RepositoryNotFoundError:
            cause = "There is no such model. Check the name, or for a private model set HF_TOKEN to your token"
        except errors.RevisionNotFoundError:
            cause = f"It has no revision {self.revision!r}"
        except Exception as error:  # The hub's client raises many kinds, from several libraries.
            first_line = str(error).strip().partition("\n")[0]
            cause = f"The hub cannot be reached, or has refused ({first_line[:200].rstrip('.')})"
        raise InputError(f"model.name: cannot fetch {name} of {self.name}. {cause}. {REMEDIES}")


def _shards(index: Path) -> list[str]:
    """Return the names of the files that an index lists."""
    try:
        return sorted({Path(name).name for name in json.loads(index.read_bytes())["weight_map"].values()})
    except (AttributeError, LookupError, TypeError, ValueError):
        raise InputError(f"{index} is no index of weights: it needs a weight_map from tensors to files.") from None
