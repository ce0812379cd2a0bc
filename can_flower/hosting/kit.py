"""A kit: the folder with all that one party needs. docs/guide/deployment.md lists its files."""

import ipaddress
import re
import ssl
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NoReturn, Self

from filelock import AcquireReturnProxy, FileLock, Timeout
from pydantic import AfterValidator

from can_flower.config import Section, normal_name, yaml_text
from can_flower.errors import InputError
from can_flower.hosting import keys

SETTINGS, AUTHORITY = "kit.yaml", "ca.crt"
AUTHORITY_KEY, CERTIFICATE, SERVER_KEY, SITES, FLOWER_HOME = "ca.key", "server.crt", "server.key", "sites", "flwr"
SITE_KEY, POLICY, AUDIT, STATE = "site.key", "policy.yaml", "audit.jsonl", "state"
SERVER = "server"
LOOPBACK = "127.0.0.1"
SECONDS_FOR_LOCK = 2


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, what: str) -> Self:
        found = re.fullmatch(r"(?:\[([0-9a-f:.]+)\]|((?:[\w-]{1,63}\.)*[\w-]{1,63})\.?):(\d{1,5})", text.lower(), re.A)
        address = cls(found[1] or found[2], int(found[3])) if found else None
        if not (found and address and 0 < address.port < 2**16) or (
            (found[1] or re.fullmatch(r"[\d.]+", address.host)) and not address.number
        ):
            raise InputError(f"{what} must be HOST:PORT, such as fl.example.org:8000 or [::1]:8000, not {text!r}.")
        return address

    @property
    def number(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class Contents(Section):
    server: str
    site: Annotated[str, AfterValidator(normal_name)] | None = None


def _refuse(problem: str) -> NoReturn:
    raise InputError(problem)


@dataclass(frozen=True)
class Kit:
    path: Path
    address: Address
    name: str
    """The site's, or else ``SERVER``."""

    @classmethod
    def open(cls, path: Path, *, server: bool) -> Self:
        file = path / SETTINGS
        if not file.exists():
            inside = sorted(str(each.parent) for each in path.glob(f"*/{SETTINGS}"))
            advice = f"It holds these: {', '.join(inside)}" if inside else "`can-flower federation init` writes them."
            raise InputError(f"{path} is not a kit. {advice}")
        contents = Contents.parse(yaml_text.read_mapping(file), f"{file}: ")
        if server and contents.site:
            raise InputError(f"{path} is the kit of the site {contents.site}, and this needs the server's.")
        if not (server or contents.site):
            raise InputError(f"{path} is the server's kit, and this needs a site's.")
        return cls(path, Address.parse(contents.server, f"{file}: server"), contents.site or SERVER)

    def trust(self) -> ssl.SSLContext:
        """Trusts this federation's authority, and no other."""
        try:
            return ssl.create_default_context(cadata=self.authority().decode("ascii"))
        except (ValueError, ssl.SSLError):
            raise InputError(f"{self.path / AUTHORITY} is not a certificate. Copy it from the server's kit.") from None

    def authority(self) -> bytes:
        return keys.read_small(self.path / AUTHORITY)

    def sites(self, complain: Callable[[str], object] = _refuse) -> dict[str, keys.PublicKey]:
        """The registered sites, in the server's kit. ``complain`` hears of each file that does not count."""
        sites: dict[str, keys.PublicKey] = {}
        for file in sorted((self.path / SITES).glob("[!.]*")):
            try:
                if file.suffix != ".pub":
                    raise InputError(f"{file} is not named SITE.pub.")
                key = keys.read_public(file)
                for name in (name for name, other in sites.items() if other == key):
                    raise InputError(f"{file} has the same key as the site {name}.")
                sites[normal_name(file.stem)] = key
            except InputError as error:
                complain(str(error))
        return sites

    def held(self, command: str) -> AcquireReturnProxy:
        """The system releases the lock if the process dies."""
        try:
            return FileLock(self.path / ".lock").acquire(timeout=SECONDS_FOR_LOCK)
        except Timeout:
            raise InputError(f"Another `can-flower {command}` is using {self.path}.") from None
        except OSError as error:
            raise InputError(f"Cannot write in {self.path}: {error.strerror}.") from None
