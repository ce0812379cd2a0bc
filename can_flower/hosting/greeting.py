"""What a site and the server tell each other before the site's SuperNode starts."""

import hashlib
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field

ROUTE = "/can-flower/greeting"


def release() -> str:
    """The version, and a checksum of the code that says what travels."""
    package = Path(__file__).parent.parent
    files = [package / "config/__init__.py", *sorted(package.glob("messages/[!.]*.py"))]
    checksum = hashlib.sha256("".join(file.read_text("utf-8") for file in files).encode()).hexdigest()
    return f"{version('can-flower')} ({checksum[:8]})"


class Greeting(BaseModel):
    """From one `join`, which has run for ``age`` seconds."""

    instance: Annotated[str, Field(max_length=32)]
    age: Annotated[float, Field(ge=0, allow_inf_nan=False)]
    release: Annotated[str, Field(max_length=100)]


class Welcome(BaseModel):
    release: str
    site: str
    """The name under which the key is registered."""
    ahead: float
    """By how many seconds the site's clock is ahead of the server's."""
    replaced: bool
    """Whether a later `join` is online with the same key."""
