"""The settings that late replies exclude."""

from can_flower.config import FederationSettings, Settings
from can_flower.errors import UnsupportedError

TIED_TO_THEIR_ROUND = ("cfed", "fedcil", "fedweit", "lander")
"""Their replies hold more than a change of weights, or play a part that one round has given them."""


def check_lateness(settings: Settings) -> None:
    federation, method = settings.federation, settings.method["name"]
    if federation.slowdown != FederationSettings().slowdown and not federation.slow_sites:
        raise UnsupportedError("federation.slowdown does nothing without federation.slow_sites.")
    key = "staleness" if federation.staleness else "slow_sites" if federation.slow_sites else None
    if key and federation.secure_sums:
        raise UnsupportedError(f"federation.secure_sums excludes federation.{key}: masks cancel only within a round.")
    if key and method == "closed-form":
        raise UnsupportedError(f"closed-form has no rounds for federation.{key}. An absent site adds its sums later.")
    if federation.staleness and method in TIED_TO_THEIR_ROUND:
        raise UnsupportedError(f"federation.staleness is not for {method}, whose replies fit only their own round.")
