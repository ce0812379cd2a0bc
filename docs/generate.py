"""Rewrite the generated blocks of the docs: ``python -m docs.generate``.

To add a block, give it an entry in ``BLOCKS``, and put its two markers in a page::

    <!-- generated: NAME -->
    <!-- end generated -->
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from can_flower.config import Section, Settings
from can_flower.errors import InputError
from can_flower.methods.table import METHODS
from server_app.settings.reading import build

DOCS = Path(__file__).parent
MARKED = re.compile(r"(?P<start><!-- generated: (?P<name>\S+) -->\n).*?(?P<end><!-- end generated -->)", re.DOTALL)


def main() -> None:
    for page in DOCS.rglob("*.md"):
        page.write_text(regenerated(page.read_text("utf-8")), "utf-8")


def regenerated(text: str) -> str:
    """Return a page's text with each generated block written anew."""
    return MARKED.sub(lambda match: f"{match['start']}\n{BLOCKS[match['name']]()}\n\n{match['end']}", text)


def settings_tables() -> str:
    """Return a table for each section of the settings but ``method``."""
    sections = defaultdict(list)
    for setting in settings_of(Settings):
        if setting.key != "method":
            section, dot, _ = setting.key.partition(".")
            row = (f"`{setting.key}`", shown(setting.default), setting.description)
            sections[f"`{section}`" if dot else "General"].append(row)
    return settings_under_headings(sections)


def method_option_tables() -> str:
    """Return a table for each set of methods that share options."""
    defaults: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for name, method in METHODS.items():
        for option in settings_of(method.options, without={"name"}):
            defaults[option.key, option.description][name] = shown(method.defaults.get(option.key, option.default))
    groups = defaultdict(list)
    for (key, description), by_method in defaults.items():
        groups[tuple(by_method)].append((f"`method.{key}`", defaults_cell(by_method), description))
    widest_first = sorted(groups, key=len, reverse=True)
    headings = {names: "Every method" if len(names) == len(METHODS) else listed(names) for names in widest_first}
    return settings_under_headings({heading: groups[names] for names, heading in headings.items()})


def exchange_table() -> str:
    """Return a table of every exchange whose answer shows anything of a site's images."""
    methods = defaultdict(list)
    for name, method in METHODS.items():
        for exchange in method.all_exchanges:
            methods[exchange].append(name)
    rows = [
        (
            f"`{exchange.name}`",
            first_sentence(str(exchange.__doc__)),
            exchange.reveals.name.lower().replace("_", " "),
            f"their {exchange.combine}" if exchange.combine else "each site's",
            shortest_list(names),
        )
        for exchange, names in sorted(methods.items(), key=lambda item: -len(item[1]))
        if exchange.reveals
    ]
    return table(("Exchange", "The answer", "Reveals", "The server needs", "Methods"), rows)


def combination_table() -> str:
    """Return a table of the methods and the other features that each feature is refused with."""
    rows = []
    for feature in FEATURES:
        methods = [name for name in METHODS if accepts(name, feature)]
        others = [each for each in FEATURES if each != feature]
        refused = [each for each in others if not any(accepts(name, feature, each) for name in methods)]
        rows.append((f"`{feature}`", shortest_list(methods), listed(each.partition("=")[0] for each in refused)))
    return table(("Setting", "Methods that take it", "Refused with"), rows)


FEATURES = (
    *("federation.secure_sums=true", "privacy.epsilon=8", "federation.defence=robust", "federation.staleness=2"),
    *("federation.slow_sites=1", "model.frozen=true", "model.name=patches", "method.keep_shares=true"),
    *("data.domains=true", "data.holdout=0.1", "data.calibration=0.1", "report.alone=true", "training.graphs=true"),
)
BLOCKS: dict[str, Callable[[], str]] = {
    "settings": settings_tables,
    "method-options": method_option_tables,
    "exchanges": exchange_table,
    "combinations": combination_table,
}


@cache
def accepts(method: str, *features: str) -> bool:
    """Return whether a run of a method may have these features."""
    if len(features) > 1 and not all(accepts(method, each) for each in features):
        return False
    base = {"method.name": method, "data.source": "folders"}
    if "experts" in METHODS[method].options.model_fields:
        base["method.experts"] = "false"
    try:
        build([base, dict(each.split("=") for each in features)])
    except InputError:
        return False
    return True


def first_sentence(docstring: str) -> str:
    """Return a docstring's first sentence as Markdown, without its full stop."""
    return re.split(r"(?<!Eq)\.(?: |$)", " ".join(docstring.replace("``", "`").split()))[0]


def shortest_list(names: Sequence[str]) -> str:
    """List these methods, or those that are not among them."""
    others = [name for name in METHODS if name not in names]
    if len(others) >= len(names):
        return listed(names)
    return f"all but {listed(others)}" if others else "all"


class Setting(NamedTuple):
    key: str
    default: Any
    description: str


def settings_of(section: type[Section], prefix: str = "", without: Iterable[str] = ()) -> Iterator[Setting]:
    """Yield each setting of a section and its subsections, by dotted key."""
    for name, field in section.model_fields.items():
        if isinstance(field.default, Section):
            yield from settings_of(type(field.default), f"{prefix}{name}.")
        elif name not in without:
            yield Setting(prefix + name, field.default, description_of(section, name))


def description_of(section: type[Section], name: str) -> str:
    """Return a field's description as one line. A field that only overrides a default has that of its base class."""
    for base in section.__mro__:
        if issubclass(base, Section) and name in base.model_fields and (text := base.model_fields[name].description):
            return " ".join(text.replace("``", "`").split())
    raise ValueError(f"The field {name!r} of {section.__module__}.{section.__qualname__} needs a docstring.")


def defaults_cell(by_method: Mapping[str, str]) -> str:
    """Give the commonest default, and then the others with their methods."""
    methods = defaultdict(list)
    for name, default in by_method.items():
        methods[default or "none"].append(name)
    usual, *others = sorted(methods, key=lambda default: len(methods[default]), reverse=True)
    return "; ".join([usual, *(f"{default} for {listed(methods[default])}" for default in others)])


def shown(default: Any) -> str:
    """Write a default as in a settings file, or nothing if it is unset."""
    if default is None:
        return ""
    if isinstance(default, float):
        return f"{default:.4g}"
    return json.dumps(default).replace('"', "")


def listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def settings_under_headings(groups: Mapping[str, Sequence[Sequence[str]]]) -> str:
    columns = ("Key", "Default", "Meaning")
    return "\n\n".join(f"### {heading}\n\n{table(columns, rows)}" for heading, rows in groups.items())


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table."""
    header, *body = ("| " + " | ".join(cell.replace("|", r"\|") for cell in row) + " |" for row in (columns, *rows))
    return "\n".join([header, "|---" * len(columns) + "|", *body])


if __name__ == "__main__":
    main()
