"""Finding a class by name, in an installed module or in a user's file."""

import hashlib
import importlib
import importlib.util
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from can_flower.errors import InputError

FILE_PREFIX = "can_flower_file_"


def import_object(address: str) -> Any:
    """Resolve ``package.module:name`` or ``/path/file.py:name``."""
    place, _, name = address.rpartition(":")
    try:
        module = _import_file(Path(place)) if place.endswith(".py") else importlib.import_module(place)
        return getattr(module, name)
    except (ImportError, AttributeError, OSError, SyntaxError, ValueError) as error:
        raise InputError(f"Cannot import {address!r}: {error}") from None


def address_of(kind: type) -> str:
    """The address by which another process finds this class."""
    module = sys.modules[kind.__module__]
    return f"{module.__file__ if module.__name__.startswith(FILE_PREFIX) else module.__name__}:{kind.__name__}"


def require_extra(module: str, extra: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise InputError(f"This needs {module}. In the checkout, run: pip install '.[{extra}]'")


def _import_file(path: Path) -> ModuleType:
    name = FILE_PREFIX + hashlib.sha256(bytes(path)).hexdigest()[:12]
    if name not in sys.modules:
        specification = importlib.util.spec_from_file_location(name, path)
        assert specification and specification.loader
        sys.modules[name] = importlib.util.module_from_spec(specification)
        try:
            specification.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
