"""Finding a class by name, in an installed module or in a user's file."""

import hashlib
import importlib
import importlib.util
import inspect
import os
import sys
import traceback
from contextlib import suppress
from types import ModuleType
from typing import Any

from can_flower.errors import UPGRADE_STEP, InputError

FILE_PREFIX = "can_flower_file_"
OUR_PACKAGES = ("can_flower", "client_app", "server_app", "strategies")

_users_packages: set[str] = set()


def import_object(address: str) -> Any:
    """Resolve ``package.module:name`` or ``/path/file.py:name``."""
    place, _, name = address.rpartition(":")
    is_file = place.endswith(".py")
    module_name = FILE_PREFIX + hashlib.sha256(os.fsencode(place)).hexdigest()[:12] if is_file else place
    package = module_name.partition(".")[0]
    if package not in OUR_PACKAGES:
        _users_packages.add(package)
    try:
        module = _import_file(place, module_name) if is_file else importlib.import_module(place)
        return getattr(module, name)
    except Exception as error:
        raise InputError(f"Cannot import {address!r}: {_cause(error)}") from None


def users_line(error: BaseException) -> str | None:
    """Return the last line of a user's code in an error's traceback, or else where their class is defined."""
    frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    for frame, line in frames:
        if frame.f_globals.get("__name__", "").partition(".")[0] in _users_packages:
            return f"{frame.f_code.co_filename}:{line}"
    for kind in (type(frame.f_locals.get("self")) for frame, _ in frames):
        if kind.__module__.partition(".")[0] in _users_packages:
            with suppress(OSError):  # A class that was built by a call has no line.
                return f"{inspect.getfile(kind)}:{inspect.getsourcelines(kind)[1]}, in {kind.__name__}"
    return None


def require_extra(module: str, extra: str) -> None:
    """Refuse to go on if an optional module is missing, and name the extra that installs it."""
    if importlib.util.find_spec(module) is None:
        raise InputError(f"This needs {module}. In the checkout, run: pip install '.[{extra}]'")


def _cause(error: Exception) -> str:
    """Describe why an import failed."""
    line = users_line(error)
    if isinstance(error, ModuleNotFoundError) and error.name == "strategies.sites":
        return f"strategies.sites, at {line}, is gone. {UPGRADE_STEP}"
    return f"{error!r} at {line}" if line and not isinstance(error, InputError) else str(error)


def _import_file(path: str, name: str) -> ModuleType:
    """Import a file as a module of this name, once."""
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
