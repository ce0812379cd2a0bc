"""Reading YAML without guessing the types of its values."""

from itertools import chain
from pathlib import Path
from typing import Any

import yaml

from can_flower.errors import InputError

MAXIMUM_BYTES = 2**20


class TextLoader(yaml.BaseLoader):
    """Leaves every scalar but null as text, for the typed settings to convert.

    YAML 1.1 would read the class ``no`` as false, ``010`` as eight and ``1e-3`` as text.
    """

    def construct_document(self, node: Any) -> Any:
        """Build the document, unless it would pass the size limit with every alias written out."""
        size = 0
        waiting = [node]
        while waiting:
            part = waiting.pop()
            size += len(part.value)
            if size > MAXIMUM_BYTES:
                _refuse("with its aliases written out it is larger than 1 MiB, the limit for settings", part)
            if not isinstance(part, yaml.ScalarNode):
                waiting += chain(*part.value) if isinstance(part, yaml.MappingNode) else part.value
        return super().construct_document(node)

    def construct_scalar(self, node: Any) -> Any:
        is_null = node.style is None and node.value in ("", "~", "null", "Null", "NULL")
        return None if is_null else node.value

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        """Build a mapping, and refuse a key that is given twice or has no value."""
        mapping = super().construct_mapping(node, deep)
        seen = set()
        for key, value in node.value:
            if key.value in seen:
                _refuse(f"the key {key.value!r} is given twice", key)
            if value.value == "" and value.style is None:  # What belongs below it may have lost its indent.
                _refuse(f"{key.value} has no value. Indent what belongs to it, or write null", key)
            seen.add(key.value)
        return mapping


def _refuse(problem: str, node: yaml.Node) -> None:
    raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def parse(text: str | bytes, origin: str) -> Any:
    """Parse YAML. ``origin`` names the file or the key in errors."""
    data = text if isinstance(text, bytes) else text.encode(errors="surrogateescape")
    try:
        return yaml.load(data, TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " It has a non-breaking space." if "\u00a0".encode() in data else ""
        raise InputError(f"{origin}{line}: {error.problem}.{hint}") from None
    except yaml.YAMLError:
        raise InputError(f"{origin} is not text in UTF-8. Save it with that encoding.") from None
    except RecursionError:
        raise InputError(f"{origin} is nested too deeply.") from None


def read_mapping(path: Path) -> dict[str, Any]:
    """Read a YAML file whose top level is a mapping."""
    try:
        with path.open("rb") as file:
            data = file.read(MAXIMUM_BYTES + 1)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    if len(data) > MAXIMUM_BYTES:
        raise InputError(f"{path} is larger than 1 MiB, the limit for settings.")
    values = parse(data, str(path))
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold lines of the form `key: value`.")
    return values
