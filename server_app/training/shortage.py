"""A run that has run out of memory: the settings to lower, and what ``resume`` lets through."""

import re

from can_flower.config import Settings
from can_flower.errors import InputError
from can_flower.training.compute import OUT_OF_MEMORY
from server_app.settings.reading import as_layer

BATCH_SIZES = ("training.batch_size", "method.replay_batch_size", "method.synthesis.batch_size")
"""They change what is learnt, but without a lower one the run might have to start again."""


def is_shortage(error: BaseException) -> bool:
    return not isinstance(error, InputError) and bool(OUT_OF_MEMORY.search(repr(error)))


def advice(settings: Settings, error: BaseException) -> str:
    values = as_layer(settings)
    keys = (*BATCH_SIZES, "data.resident_megabytes") if re.search("CUDA|CUBLAS|CUDNN", str(error)) else BATCH_SIZES
    listed = " or ".join(f"{key} (now {values[key]})" for key in keys if values.get(key))
    return f"There is too little memory. Give resume a lower {listed}. With --runtime in-process, sites take turns."


def lowered(before: Settings, after: Settings) -> list[str]:
    """A replay batch of 0 stands for the real batch's size, so it is not a lower one."""
    old, new = as_layer(before), as_layer(after)
    return [key for key in BATCH_SIZES if key in old and 0 < new.get(key, 0) < old[key]]
