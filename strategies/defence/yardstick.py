"""What is too large among sites, whether a count of images or the length of a change."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

FEWEST_COMPARED = 3
"""Of two sites that differ, either may be the wrong one."""
COUNT_CAPPED, COUNT_NAMED = 4, 20
"""In yardsticks."""
SMALLEST_COUNT = 50
"""No yardstick of counts is lower, since a few images more are no claim."""


class Finding(NamedTuple):
    """Why a site looks wrong. ``rule`` tells one fault from another, and ``reason`` may hold figures."""

    rule: str
    reason: str
    excludes: bool = True


def borne(sites: int) -> int:
    """How many bad sites the rules bear: fewer than a third, or one."""
    return max(1, (sites - 1) // 3)


def yardstick(sizes: Iterable[float]) -> float:
    """The largest size that the bad sites cannot have set. A median would make many small sites the measure of all."""
    ranked = sorted(sizes, reverse=True)
    return ranked[min(borne(len(ranked)), len(ranked) - 1)] if ranked else 0


def count_shares(counts: Mapping[str, float]) -> dict[str, float]:
    """For each site that claims too many images, the share of them that leaves it at the yardstick."""
    usual = max(SMALLEST_COUNT, yardstick(counts.values()))
    return {site: usual / count for site, count in counts.items() if count > COUNT_CAPPED * usual}


def count_findings(counts: Mapping[str, float]) -> dict[str, Finding]:
    """A large site may be honest, so it is capped and never left out."""
    if sum(count > 0 for count in counts.values()) < FEWEST_COMPARED:
        return {}
    usual = yardstick(counts.values())
    return {
        site: Finding("count", f"it claims {count:,.0f} images, where other large sites have {usual:,.0f}", False)
        for site, count in counts.items()
        if count > COUNT_NAMED * max(SMALLEST_COUNT, usual)
    }
