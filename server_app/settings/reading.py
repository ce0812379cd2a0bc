"""From a preset or a file, and ``key=value`` overrides, to checked settings."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import configs
from can_flower.config import HUGGING_FACE, Change, ModelSettings, Settings, is_own_backbone, yaml_text
from can_flower.config.conflicts import conflicts, resolved, with_implied
from can_flower.errors import InputError, UnsupportedError, suggestion
from can_flower.methods.table import DEFAULT_METHOD, METHODS, find_method, method_of
from server_app.settings.paths import absolute, require_text

PRESETS = {
    path.stem: path
    for folder in ("presets", "papers")
    for path in sorted(Path(configs.__file__).with_name(folder).glob("*.yaml"))
}
PATH_KEYS = ("data.path", "data.public", "model.weights")
DEEPEST_BASE = 8
BY_METHOD, BY_MODEL, IF_PRIVATE = "by_method", "by_model", "if_private"
"""The sections of a file that are laid over the rest of it, in this order, if they apply to the run."""
OPERATIONAL = Settings.dotted_keys(marked=Change.ANY_TIME)
"""The keys that say how and where a run works, and not what it learns."""

Layer = dict[str, Any]
"""Settings from one place, by dotted key."""


def load_settings(config: str, overrides: Sequence[str] = (), directory: Path | None = None) -> Settings:
    """Return the checked settings of a preset or a file, with the overrides applied.

    Relative paths are taken from ``directory``. Without one they are refused.
    """
    return build([*read_layers(config, directory), parse_overrides(overrides, directory)])


def read_layers(config: str, directory: Path | None, depth: int = 0) -> list[Layer]:
    """Return the layers of a preset or a file: those of the ``base`` that it names, and then its own."""
    path = PRESETS.get(config) or absolute(config, directory, "The settings file")
    if not path.exists():
        raise InputError(f"{config!r} is neither a file nor a preset.{suggestion(config, PRESETS)}")
    if depth > DEEPEST_BASE:
        raise InputError(f"{path}: base leads in a circle.")
    values = yaml_text.read_mapping(path)
    home = Path.cwd() if config in PRESETS else path.parent
    sections = _take_sections(values, path)
    layer = flatten(values, str(path))
    base = layer.pop("base", None)
    below = read_layers(str(base), path.parent, depth + 1) if base else []
    for section, cases in sections.items():
        layer[section] = {case: anchor(flatten(each, str(path)), home) for case, each in cases.items()}
    return [*below, anchor(layer, home)]


def _take_sections(values: dict[str, Any], path: Path) -> dict[str, dict[Any, Any]]:
    """Remove a file's conditional sections from its values, and return each one's settings by case."""
    sections = {section: values.pop(section, None) for section in (BY_METHOD, BY_MODEL, IF_PRIVATE)}
    sections[IF_PRIVATE] = sections[IF_PRIVATE] and {True: sections[IF_PRIVATE]}
    for section, cases in sections.items():
        if cases and not (isinstance(cases, dict) and all(isinstance(each, dict) for each in cases.values())):
            for_each = "" if section == IF_PRIVATE else f" for each {section.removeprefix('by_')}'s name"
            raise InputError(f"{path}: {section} must have a group of settings{for_each}.")
    for name in (sections[BY_METHOD] or {}).keys() - METHODS.keys():
        raise InputError(f"{path}: {BY_METHOD} names {name!r}, which is no method.{suggestion(str(name), METHODS)}")
    for name in sections[BY_MODEL] or ():
        ModelSettings.parse({"name": name}, f"{path}: {BY_MODEL}.")
    return {section: cases for section, cases in sections.items() if cases}


def parse_overrides(overrides: Sequence[str], directory: Path | None) -> Layer:
    """Return the layer that ``key=value`` arguments give. Paths and the names of code are not read as YAML."""
    layer: Layer = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not (key and equals):
            raise InputError(f"Expected key=value, not {override!r}.")
        if not text.strip():
            raise InputError(f"{key} has no value. For none, write {key}=null.")
        verbatim = key in (*PATH_KEYS, "method.name") and text != "null"
        verbatim |= key == "model.name" and is_own_backbone(text)
        added = flatten({key: text if verbatim else yaml_text.parse(text, key)}, key)
        if twice := layer.keys() & added.keys():
            raise InputError(f"{min(twice)} is given twice.")
        layer |= added
    return anchor(layer, directory)


def flatten(values: Mapping[Any, Any], origin: str, prefix: str = "") -> Layer:
    """Turn nested settings into dotted keys. ``origin`` names their source in errors."""
    if prefix.count(".") > 3:
        raise InputError(f"{origin}: unknown setting {prefix[:-1]!r}.")
    layer: Layer = {}
    for key, value in values.items():
        added = flatten(value, origin, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
        if twice := layer.keys() & added.keys():
            raise InputError(f"{origin}: {min(twice)} is given twice.")
        layer |= added
        if len(layer) > 1000:
            raise InputError(f"{origin} has more keys than there are settings.")
    return layer


def anchor(layer: Layer, directory: Path | None) -> Layer:
    """Make a layer's paths absolute, and infer ``data.source`` from ``data.path`` if it is not given."""
    paths = [key for key in PATH_KEYS if isinstance(layer.get(key), str)]
    layer = layer | {key: str(absolute(layer[key], directory, key)) for key in paths}
    for key in paths:
        require_text(layer[key], key)
    for key in ("method.name", "model.name"):
        place, _, name = str(layer.get(key)).rpartition(":")
        if place.endswith(".py"):
            layer[key] = f"{absolute(place, directory, key)}:{name}"
    if isinstance(path := layer.get("data.path"), str):
        layer.setdefault("data.source", source_of(Path(path)))
    return layer


def source_of(path: Path) -> str:
    """Return the ``data.source`` that suits what is at this path."""
    for folder, source in [("cifar-10-batches-py", "cifar10"), ("cifar-100-python", "cifar100")]:
        if (path / folder).is_dir():
            return source
    return "npz" if path.suffix.lower() == ".npz" else "folders"


def build(layers: Sequence[Layer]) -> Settings:
    """Lay each layer over those before it, and check the result."""
    merged = _merged(layers)
    return _checked(Settings.parse(_nested(_backbone_defaults(merged) | merged)))


def _merged(layers: Sequence[Layer]) -> Layer:
    """Return one layer in which later layers override earlier ones."""
    names = list(accumulate(layers, lambda name, layer: layer.get("method.name", name), initial=DEFAULT_METHOD))
    last = ChainMap(*reversed(layers))
    model, private = last.get("model.name", ModelSettings().name), last.get("privacy.epsilon") is not None
    cases = {BY_METHOD: str(names[-1]), BY_MODEL: str(model), IF_PRIVATE: private}
    merged: Layer = {"method.name": DEFAULT_METHOD}
    for name, layer in zip(names[1:], layers, strict=True):
        # A later layer that switches the method takes over only the options that its method has.
        foreign = _option_keys(name) - _option_keys(names[-1]) if name != names[-1] else set()
        merged = {key: value for key, value in merged.items() if not _outdated(key, layer)}
        merged |= {key: value for key, value in layer.items() if key not in foreign}
        for section, case in cases.items():
            if isinstance(merged.get(section), dict):
                merged |= merged.pop(section).get(case, {})
    return merged


def _nested(layer: Layer) -> dict[str, Any]:
    """Turn dotted keys into nested settings."""
    nested: dict[str, Any] = {}
    for key, value in sorted(layer.items()):
        *groups, last = key.split(".")
        place = nested
        for group in groups:
            place = place.setdefault(group, {})
            if not isinstance(place, dict):
                raise InputError(f"{group} is a group of settings, such as {key}; it takes no value of its own.")
        place[last] = value
    return nested


def _checked(settings: Settings) -> Settings:
    """Return the settings with the method's options filled in, or refuse those that do not combine."""
    method = method_of(settings)
    options = method.options.parse({**method.defaults, **settings.method}, "method.")
    settings = settings.model_copy(update={"method": options.model_dump(mode="json")})
    settings = with_implied(method.strategy_class.adapt_settings(settings))
    if found := conflicts(resolved(settings)):
        raise UnsupportedError(found[0])
    return settings


def _backbone_defaults(layer: Layer) -> Layer:
    """Return the defaults for a user's or a Hugging Face backbone.

    Few of these have stages, and a ``view`` in a user's network fails on channels-last maps.
    """
    name = str(layer.get("model.name"))
    defaults: Layer = {"training.channels_last": False} if is_own_backbone(name) else {}
    if (defaults or name.startswith(HUGGING_FACE)) and "method.descriptor" in _option_keys(layer["method.name"]):
        defaults["method.descriptor"] = "features"
    return defaults


def _option_keys(name: object) -> set[str]:
    return set(find_method(name).options.dotted_keys("method."))


def _outdated(key: str, layer: Layer) -> bool:
    """Return whether a layer's choice makes a key of the layers below it meaningless."""
    if key in ("tasks.count", "tasks.classes"):
        by_domain = layer.get("tasks.domains") or str(layer.get("data.domains")).lower() in ("true", "yes", "on", "1")
        return bool(layer.get("tasks.count") or layer.get("tasks.classes") or by_domain)
    return key == "data.path" and layer.get("data.source") == "digits"


def as_layer(settings: Settings) -> Layer:
    return flatten(settings.model_dump(mode="json"), "the run's settings")


def changes(before: Settings, after: Settings) -> list[str]:
    """Return the keys whose values differ, with ``method.name`` first.

    ``model.published`` is left out if ``after`` does not have it yet.
    """
    if not after.model.published:
        before = before.model_copy(update={"model": before.model.model_copy(update={"published": None})})
    old = as_layer(build([as_layer(before)]))
    new = as_layer(after)
    return sorted((key for key in old | new if old.get(key) != new.get(key)), key=lambda key: key != "method.name")


def is_fixed(key: str, settings: Settings) -> bool:
    """Return whether a key, or the setting that it is a part of, may never change in a run with these settings."""
    fixed = Settings.dotted_keys(marked=Change.NEVER) + method_of(settings).options.dotted_keys("method.", Change.NEVER)
    return any(f"{key}.".startswith(f"{each}.") for each in fixed)
