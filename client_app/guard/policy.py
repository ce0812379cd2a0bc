"""What a site lets the server ask for: a file at the site, which no message can change."""

import textwrap
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, model_validator

from can_flower.config import Count, Delta, Epsilon, Section, yaml_text
from can_flower.errors import InputError, suggestion
from can_flower.messages.exchange import Reveals
from can_flower.methods.table import METHODS

DEFAULT_METHODS = tuple(name for name, method in METHODS.items() if method.reveals < Reveals.IMAGE_LIKENESS)
_LEFT_OUT = ", ".join(name for name in METHODS if name not in DEFAULT_METHODS)

TEMPLATE = f"""\
# What this site lets the server ask for. It is read for every message, so a change needs no restart.

# The methods that may run. Those that let images or their likeness be rebuilt are left out: {_LEFT_OUT}.
# List a method of your own as the server names it: package.module:METHOD or /FOLDER/FILE.py:METHOD.
methods: [
{textwrap.fill(", ".join(DEFAULT_METHODS), 118, initial_indent="  ", subsequent_indent="  ", break_on_hyphens=False)}
]

# Whether this site's own weights may leave unmasked.
individual_models: true

# The lowest method.minimum_count that the server may ask for: the fewest persons behind a sum of features or scores.
minimum_count: 5

# Which images are one person's, as data.group: a table's column, folder, top, auto or none. With null, the site keeps
# the first groups that it finds, and only until then takes the server's data.group, if that is not top.
# An image without a group is a person.
group: null
# With `group`, whether this site's folders are <domain>/<class>/. Runs must then have the same data.domains.
domains: false

# Whether every sum must be masked. Runs then need federation.secure_sums=true.
secure_sums: false

# Whether a masked sum that was never completed may be repeated over other sites, as it must be when a site is lost.
second_attempts: true

# Whether images that were in a completed sum may enter one like it with other sites, as in a new run after a site has
# come or gone. The server can then subtract the two, and see that site's part. `extend` needs no such leave.
regrouping: false

# The sites with which sums may be masked, as NAME: FINGERPRINT. `can-flower join` prints a site's fingerprint.
# With null, they are those of the kit's peers.json. Without that file, a key is trusted when it is first seen.
peers: null

# If set, only runs with privacy.epsilon, and this much for a person over all tasks and runs, at this delta.
epsilon: null
delta: 0.00001
"""


def _method(name: str) -> str:
    place = name.rpartition(":")[0]
    if not place and name not in METHODS:
        raise ValueError(f"there is no method {name!r}.{suggestion(name, METHODS)}")
    if place.endswith(".py") and not Path(place).is_absolute():
        raise ValueError(f"{place} must be an absolute path.")
    return name


def _fingerprint(text: str) -> str:
    digits = text.lower().translate(str.maketrans("", "", "-: "))
    if len(digits) != 32 or set(digits) - set("0123456789abcdef"):
        raise ValueError(f"{text!r} is not a fingerprint, which has 32 hexadecimal digits.")
    return digits


class Policy(Section):
    methods: tuple[Annotated[str, AfterValidator(_method)], ...] = DEFAULT_METHODS
    individual_models: bool = True
    minimum_count: Count = 5
    group: Annotated[str, Field(min_length=1)] | None = None
    domains: bool = False
    secure_sums: bool = False
    second_attempts: bool = True
    regrouping: bool = False
    peers: Annotated[dict[str, Annotated[str, AfterValidator(_fingerprint)]], Field(min_length=1)] | None = None
    epsilon: Epsilon | None = None
    delta: Delta = 1e-5

    @model_validator(mode="after")
    def _domains_have_group(self) -> Self:
        if self.domains and not self.group:
            raise ValueError("domains does nothing without group.")
        return self


def read_policy(path: Path) -> Policy:
    values = yaml_text.read_mapping(path)
    try:
        return Policy.parse(values)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
