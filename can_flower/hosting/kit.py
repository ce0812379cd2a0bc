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
PEERS, SIGNER_KEY = "peers.json", "peers.key"
STATE_ELSEWHERE = "state.path"
"""Has the path of the state folder, if `join` was last given another than the kit's own."""
DATA_FOLDER = "data.path"
"""Has the path of the images that `join` was last given."""
OFFER = "model.json"
"""In a site's kit: what the server has said of the model beside it."""
OFFERED_RUN = "run.path"
"""In the server's kit: has the path of the run whose model the sites get."""
SERVER = "server"
LOOPBACK = "127.0.0.1"
SECONDS_FOR_LOCK = 2


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, what: str) -> Self:
        """Read HOST:PORT. ``what`` names the text's origin in an error."""
        found = re.fullmatch(r"(?:\[([0-9a-f:.]+)\]|((?:[\w-]{1,63}\.)*[\w-]{1,63})\.?):(\d{1,5})", text.lower(), re.A)
        if found:
            address = cls(found[1] or found[2], int(found[3]))
            is_name = not found[1] and not re.fullmatch(r"[\d.]+", address.host)
            if 0 < address.port < 2**16 and (is_name or address.ip):
                return address
        raise InputError(f"{what} must be HOST:PORT, such as fl.example.org:8000 or [::1]:8000, not {text!r}.")

    @property
    def ip(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
        """The host as an IP address, or ``None`` if it is a name."""
        try:
            return ipaddress.ip_address(self.host)
        except ValueError:
            return None

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


class KitFile(Section):
    """What kit.yaml holds."""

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
        """Open the server's kit or a site's, and refuse one of the other kind."""
        file = path / SETTINGS
        if not file.exists():
            inside = sorted(str(each.parent) for each in path.glob(f"*/{SETTINGS}"))
            advice = f"It holds these: {', '.join(inside)}" if inside else "`can-flower federation init` writes them."
            raise InputError(f"{path} is not a kit. {advice}")
        contents = KitFile.parse(yaml_text.read_mapping(file), f"{file}: ")
        if server and contents.site:
            raise InputError(f"{path} is the kit of the site {contents.site}, and this needs the server's.")
        if not (server or contents.site):
            raise InputError(f"{path} is the server's kit, and this needs a site's.")
        return cls(path, Address.parse(contents.server, f"{file}: server"), contents.site or SERVER)

    def state_folder(self) -> Path:
        """Return the state folder that the site's last `join` has used."""
        note = self.path / STATE_ELSEWHERE
        return Path(note.read_text()) if note.exists() else self.path / STATE

    def data_folder(self) -> Path | None:
        """Return the folder of images that the site's last `join` has used."""
        note = self.path / DATA_FOLDER
        return Path(note.read_text()) if note.exists() else None

    def trust(self) -> ssl.SSLContext:
        """Return a TLS context that trusts this federation's authority, and no other."""
        try:
            return ssl.create_default_context(cadata=self.authority().decode("ascii"))
        except (ValueError, ssl.SSLError):
            raise InputError(f"{self.path / AUTHORITY} is not a certificate. Copy it from the server's kit.") from None

    def authority(self) -> bytes:
        return keys.read_pem(self.path / AUTHORITY)

    def sites(self, on_error: Callable[[str], object] = _refuse) -> dict[str, keys.PublicKey]:
        """Read the registered sites' keys from the server's kit. ``on_error`` is told of each unusable file."""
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
                on_error(str(error))
        return sites

    def lock(self, command: str) -> AcquireReturnProxy:
        """Take the kit for one command alone. The system releases the lock if the process dies."""
        try:
            return FileLock(self.path / ".lock").acquire(timeout=SECONDS_FOR_LOCK)
        except Timeout:
            raise InputError(f"Another `can-flower {command}` is using {self.path}.") from None
        except OSError as error:
            raise InputError(f"Cannot write in {self.path}: {error.strerror}.") from None
