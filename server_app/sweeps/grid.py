"""A sweep's settings, crossed with its grid of values."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

from can_flower.errors import InputError
from server_app.settings.reading import Layer

Axis = dict[str, dict[str, Any]]
"""The choices for one side of the grid, as groups of settings by label."""


def axes_of(grid: Layer) -> list[Axis]:
    """A value's label is ``lr=0.01``. It has the whole key where the last part would not tell which is meant."""
    endings, axes = Counter(["name", *(key.rpartition(".")[2] for key in grid)]), []
    for key, values in grid.items():
        if not (isinstance(values, list) and values):
            raise InputError(f"grid: {key} must have a list of values in brackets, such as [0.01, 0.04].")
        ending, axis = key.rpartition(".")[2], {}
        for value in values:
            label = f"{ending if endings[ending] == 1 else key}={_spelt(value)}"
            if label in axis:
                raise InputError(f"grid: {key} has the value {_spelt(value)} twice. Decimals take a point.")
            axis[label] = {key: value}
        axes.append(axis)
    return axes


def crossed(axes: Sequence[Axis]) -> dict[str, list[dict[str, Any]]]:
    """For each point its label, and a group of settings from every axis. The last axis changes fastest."""
    points = product(*(axis.items() for axis in axes))
    return {", ".join(label for label, _ in point if label): [group for _, group in point] for point in points}


def _spelt(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_spelt, value))}]"
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_spelt(each)}" for key, each in value.items()) + "}"
    return "null" if value is None else str(value)
