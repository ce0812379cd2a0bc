"""Whether ``bad_sites`` and ``federation.defence`` suit the sites that have come."""

from can_flower.config import Settings
from can_flower.console import say, warn
from can_flower.errors import InputError, suggestion
from strategies.defence.suspects import MIN_SITES
from strategies.federation.roster import Roster


def check_bad_sites(settings: Settings, roster: Roster) -> None:
    if settings.federation.defence != "none" and len(roster.nodes) < MIN_SITES:
        warn(f"With fewer than {MIN_SITES} sites, federation.defence can limit their weight, but name none.")
    bad = settings.bad_sites
    if bad.kind == "none":
        return
    if not roster.simulated:
        raise InputError("bad_sites is for simulation, and these sites are deployed.")
    for name in bad.names:
        if name not in roster.nodes:
            known = suggestion(name, list(roster.nodes)) or f" The first is {min(roster.nodes)!r}."
            raise InputError(f"bad_sites.names: there is no site {name!r}.{known}")
    say(f"bad_sites makes {', '.join(bad.names)} misbehave: {bad.kind}.")


def check_swapped_classes(settings: Settings, tasks: list[list[str]]) -> None:
    if (pair := settings.bad_sites.classes) and not any(set(pair) <= set(task) for task in tasks):
        raise InputError(f"bad_sites.classes: no task has both {pair[0]!r} and {pair[1]!r}.")
