"""A sweep file, read into the runs that it asks for. docs/reference/commands.md describes it."""

import hashlib
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field

import configs
from can_flower.config import Section, Settings, Whole, yaml_text
from can_flower.console import warn
from can_flower.errors import InputError, UnsupportedError, suggestion
from server_app.settings.paths import absolute
from server_app.settings.reading import OPERATIONAL, Layer, anchor, as_layer, build, flatten, read_layers

SWEEPS = {path.stem: path for path in sorted((Path(configs.__file__).parent / "sweeps").glob("*.yaml"))}
MAXIMUM_RUNS = 10_000
HARMLESS = (*OPERATIONAL, "data.download")
"""Keys that leave an experiment as it is. Published figures also allow for ``data.public``, which no preset names."""

HEADINGS = {
    "final_accuracy": "Final accuracy",
    "last_rounds_accuracy": "Over the last rounds",
    "average_accuracy": "Average accuracy",
    "forgetting": "Forgetting",
    "final_task_id_accuracy": "Given the task",
    "final_top_k_accuracy": "Top-k accuracy",
    "overall_accuracy": "Accuracy after task",
    "first_task_accuracy": "First task after task",
    "seconds": "Seconds",
    "megabytes": "Traffic, MB",
}
Figure: Any = Literal[*HEADINGS]
Groups = dict[str, dict[str, Any]]
Axis = dict[str, dict[str, Any]]
"""The choices for one side of the grid, as groups of settings by label."""
ONE_OR_MORE = BeforeValidator(lambda value: value if isinstance(value, list) else [value])


def _by_name(methods: object) -> object:
    """Expand a list of methods' names into a group of settings for each."""
    if isinstance(methods, list) and all(isinstance(name, str) for name in methods):
        return {name: {"method.name": name} for name in methods}
    return methods


class SweepFile(Section):
    title: str = "Sweep"
    note: str = ""
    base: str = "demo"
    common: dict[str, Any] = Field(default_factory=dict)
    methods: Annotated[Groups, BeforeValidator(_by_name), Field(min_length=1)]
    settings: Annotated[Groups, Field(min_length=1)] = Field(default={"": {}})
    grid: dict[str, Any] = Field(default_factory=dict)
    """A list of values for each key. Every setting is run with every combination."""
    seeds: Annotated[list[Whole], ONE_OR_MORE, Field(min_length=1)] = Field(default=[0])
    figures: Annotated[list[Figure], ONE_OR_MORE, Field(min_length=1)] = Field(default=["final_accuracy"])
    published: dict[Figure, dict[str, list[float | list[float | None] | None]]] = Field(default_factory=dict)
    """By figure and method, an entry for each setting."""


class Trial(NamedTuple):
    """One run of a sweep."""

    method: str
    setting: str
    settings: Settings

    @property
    def folder(self) -> Path:
        labels = filter(None, (self.setting, self.method))
        return Path(*map(folder_name, labels), f"seed-{self.settings.seed}")


class Sweep(NamedTuple):
    file: SweepFile
    methods: list[str]
    settings: list[str]
    trials: list[Trial]
    """Seed by seed, so that a sweep that is cut short has a whole table."""
    refused: dict[tuple[str, str], str]
    """By method and setting, why the method cannot serve it."""
    as_published: bool
    """Whether the settings are those that the published figures are for."""


def folder_name(label: str) -> str:
    """Return the label if every file system keeps it apart from others, and else a plain form of it with a hash."""
    if re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,59}", label):
        return label
    plain = re.sub(r"[^a-z0-9]+", "-", label.lower()).strip("-")[:50]
    return f"{plain}+{hashlib.sha256(label.encode()).hexdigest()[:6]}"


def read_sweep(
    name: str, overrides: Layer, preset: str | None = None, only: Sequence[str] = (), seeds: Sequence[int] | None = None
) -> Sweep:
    """Read a sweep file into its runs, and check the settings of all before any starts."""
    path = SWEEPS.get(name) or absolute(name, Path.cwd(), "The sweep file")
    if not path.exists():
        raise InputError(f"{name!r} is neither a file nor one of our sweeps.{suggestion(name, SWEEPS)}")
    file, home = _parse(path), Path.cwd() if name in SWEEPS else path.parent
    if "seed" in overrides:
        raise InputError("A sweep has several seeds. In place of seed=, give --seeds.")
    sides = [file.methods, file.settings, *_grid_axes(file, path, overrides | ({"base": preset} if preset else {}))]
    labels = [label for side in sides for label in side]
    for label in set(only).difference(labels):
        raise InputError(f"--only: {path} has no {label!r}.{suggestion(label, labels)}")
    methods, *axes = ({label: side[label] for label in side if label in only} or side for side in sides)
    seeds = list(dict.fromkeys(seeds or file.seeds))
    if (count := math.prod(map(len, (methods, seeds, *axes)))) > MAXIMUM_RUNS:
        asked = f"{count:,}" if count < 10**15 else "countless"
        raise InputError(f"{path} asks for {asked} runs; the limit is {MAXIMUM_RUNS:,}.")

    settings, trials, refused = _grid_points(axes), [], {}
    for seed, setting, method in product(seeds, settings, methods):
        groups = (file.common, *settings[setting], methods[method])
        place = " in ".join(map(repr, filter(None, (method, setting))))
        try:
            own = [anchor(flatten(group, str(path)), home) for group in groups]
            base = [file.base, *(layer.pop("base") for layer in own if "base" in layer)][-1]
            layers = read_layers(preset, Path.cwd()) if preset else read_layers(str(base), home)
            trials.append(Trial(method, setting, build([*layers, *own, overrides, {"seed": seed}])))
            options = {key for layer in own for key in layer if key.startswith("method.")}
            if seed == seeds[0] and (lacking := sorted(options - as_layer(trials[-1].settings).keys())):
                warn(f"{path}, {place}: its method has no {', '.join(lacking)}, and runs without.")
        except UnsupportedError as error:
            refused[method, setting] = str(error)
        except InputError as error:
            raise InputError(f"{path}, {place}: {error}") from None
    as_published = preset in (None, file.base) and all(key in (*HARMLESS, "data.public") for key in overrides)
    return Sweep(file, list(methods), list(settings), trials, refused, as_published)


def _grid_axes(file: SweepFile, path: Path, given: Layer) -> list[Axis]:
    """Return the grid's axes. Refuse a key that is also set elsewhere, since one of the two would be ignored."""
    values = flatten(file.grid, str(path))
    if "seed" in values:
        raise InputError(f"{path}: a sweep has several seeds. In place of grid.seed, give seeds at the top.")
    if values and file.published:
        raise InputError(f"{path}: published figures go by setting, so they cannot stand beside a grid.")
    others = [(repr(label), group) for side in (file.settings, file.methods) for label, group in side.items()]
    for name, group in [*others, ("the command line", given)]:
        if twice := values.keys() & flatten(group, str(path)).keys():
            raise InputError(f"{path}: {min(twice)} is in the grid, and {name} sets it too. Give it once.")
    try:
        return _axes_of(values)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _parse(path: Path) -> SweepFile:
    values = yaml_text.read_mapping(path)
    try:
        file = SweepFile.parse(values) if "methods" in values else None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if file is None:
        raise InputError(f"{path} has no `methods`. A sweep file lists them, such as `methods: [can, lwf]`.")
    for figure, rows in file.published.items():
        for method, row in rows.items():
            if method not in file.methods or len(row) != len(file.settings):
                raise InputError(f"{path}: published.{figure}.{method} must be a method's, with an entry per setting.")
    if any("seed" in group for group in (file.common, *file.settings.values(), *file.methods.values())):
        raise InputError(f"{path}: a sweep has several seeds. In place of seed, give seeds at the top.")
    return file


def _axes_of(grid: Layer) -> list[Axis]:
    """Return an axis for each key, with labels such as ``lr=0.01``. An ambiguous label gets the whole key."""
    endings = Counter(["name", *(key.rpartition(".")[2] for key in grid)])
    axes = []
    for key, values in grid.items():
        if not (isinstance(values, list) and values):
            raise InputError(f"grid: {key} must have a list of values in brackets, such as [0.01, 0.04].")
        ending, axis = key.rpartition(".")[2], {}
        for value in values:
            label = f"{ending if endings[ending] == 1 else key}={_spell(value)}"
            if label in axis:
                raise InputError(f"grid: {key} has the value {_spell(value)} twice. Decimals take a point.")
            axis[label] = {key: value}
        axes.append(axis)
    return axes


def _grid_points(axes: Sequence[Axis]) -> dict[str, list[dict[str, Any]]]:
    """Return each point's label, and its settings from every axis. The last axis changes fastest."""
    points = product(*(axis.items() for axis in axes))
    return {", ".join(label for label, _ in point if label): [group for _, group in point] for point in points}


def _spell(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_spell, value))}]"
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{key}:{_spell(each)}" for key, each in value.items()) + "}"
    return "null" if value is None else str(value)
