"""The sites that a running server knows, kept in step with the keys in its kit."""

import time
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from can_flower.console import say, warn
from can_flower.hosting import keys
from can_flower.hosting.delivery import Holding
from can_flower.hosting.flower import signatures
from can_flower.hosting.flower.superlink import SuperLink
from can_flower.hosting.greeting import Greeting
from can_flower.hosting.kit import Kit


@dataclass
class Member:
    name: str
    key: keys.PublicKey
    node: int
    online: bool = False
    """As it was last announced."""
    address: str | None = None
    last_seen: str | None = None
    problem: str | None = None
    instance: str = ""
    started: float = 0
    """When the `join` of that instance began, on this process's monotonic clock."""
    pulls: int = 0
    """How often the site has asked for a message."""
    holding: Holding | None = None
    """What it has last said of its model."""

    @property
    def model(self) -> str | None:
        return self.holding.revision if self.holding else None

    def seen_at(self, address: str) -> None:
        self.address = address.removeprefix("::ffff:")
        self.last_seen = datetime.now(UTC).isoformat("T", "seconds")

    def set_problem(self, problem: str | None) -> None:
        """Record why the site cannot join, and warn if it could before."""
        if problem and not self.problem:
            warn(f"{self.name} cannot join: {problem}.")
        self.problem = problem


class Members:
    def __init__(self, kit: Kit, link: SuperLink) -> None:
        self.kit, self.link = kit, link
        self.by_identity: dict[str, Member] = {}
        self._complaints: set[str] = set()
        self.refresh()

    def refresh(self) -> None:
        """Register and unregister sites as the kit lists them now, and say who has come or gone."""
        complaints: set[str] = set()
        listed = {signatures.identity(key): (name, key) for name, key in self.kit.sites(complaints.add).items()}
        for complaint in sorted(complaints - self._complaints):
            warn(f"{complaint} It is left out.")
        self._complaints = complaints
        for identity, member in list(self.by_identity.items()):
            if listed.get(identity) != (member.name, member.key):
                self.link.unregister(self.by_identity.pop(identity).node)
                say(f"{member.name} was removed.")
            elif member.online != self.link.is_online(member.node):
                member.online = not member.online
                say(f"{member.name} is online, at {member.address}." if member.online else f"{member.name} is offline.")
        for identity, (name, key) in listed.items():
            if identity not in self.by_identity:
                self.by_identity[identity] = Member(name, key, self.link.register(name, key))

    def reset_node(self, member: Member) -> None:
        """Register a site that starts as a new node, so that nothing waits for its old node to time out."""
        self.link.unregister(member.node)
        member.node = self.link.register(member.name, member.key)
        member.problem = None

    def is_replaced(self, member: Member, greeting: Greeting) -> bool:
        """Whether a host that started later is online with the same kit. If not, record this one as the site's."""
        started = time.monotonic() - greeting.age
        if greeting.instance != member.instance and started < member.started and self.link.is_online(member.node):
            warn(f"Two hosts have joined with {member.name}'s kit. The later one stays, and the other is told to stop.")
            return True
        member.instance, member.started = greeting.instance, started
        return False

    def yet_to_see(self, offer: str | None) -> list[str]:
        """Return the sites that are online and ask for models, but have not yet taken or refused this offer."""
        online = (each for each in self.by_identity.values() if each.online)
        return [each.name for each in online if offer and each.holding and each.holding.seen != offer]

    def status(self) -> dict[str, dict[str, Any]]:
        self.refresh()
        fields = ("online", "address", "last_seen", "problem", "model")
        return {each.name: {field: getattr(each, field) for field in fields} for each in self.by_identity.values()}
