"""What `join` checks before it starts. Each failure names its cause."""

import socket
import ssl
from contextlib import suppress
from datetime import UTC, datetime
from itertools import chain
from pathlib import Path

import httpx
from pydantic import ValidationError

from can_flower.config import DataSettings
from can_flower.console import warn
from can_flower.errors import ChoiceError, InputError
from can_flower.hosting import greeting, keys
from can_flower.hosting.flower import signatures
from can_flower.hosting.greeting import Greeting, Welcome
from can_flower.hosting.kit import AUTHORITY, SETTINGS, Kit

SECONDS_TO_ANSWER = 15
OUT_OF_DATE, OTHER_NAME = (9, 10), (62, 64)
"""OpenSSL's codes for a certificate that is not yet or no longer valid, or is for another host."""


class ServerError(InputError):
    """The site cannot work with its server now. Each subclass is one cause, and waiting may mend any."""


class UnreachableError(ServerError):
    """Nothing answers at the server's address."""


class CertificateError(ServerError):
    """The server's certificate is out of date, for another name, or another federation's."""


class ClockError(ServerError):
    """The site's clock and the server's are too far apart."""


class ReleaseError(ServerError):
    """The server runs another release, or another program."""


class RejectedError(InputError):
    """The server does not take this key, or this host. Waiting will not mend that."""


class ReplacedError(RejectedError):
    """A later host has joined with the same key."""


def check_images(root: Path) -> None:
    """Require one readable training image, with or without domains, since those are the run's choice."""
    from can_flower.data import split_rules
    from can_flower.data.files import subfolders

    try:
        _require_image(root, DataSettings(source="folders"))
    except ChoiceError as error:
        warn(f"{root} can serve only runs whose settings say how to read it. {error}")
    except InputError as error:
        if any(split_rules.is_plain(folder.name) for folder in subfolders(root)):
            raise
        try:
            _require_image(root, DataSettings(source="folders", domains=True))
        except InputError:
            raise error from None
        warn(f"{root} can serve only runs with data.domains=true. For others: {error}")


def _require_image(root: Path, data: DataSettings) -> None:
    from can_flower.data import discovery
    from can_flower.data.pictures import decode

    listing = discovery.find_split(root, "train", data, secret=True)
    for path in chain(*listing.files.values()) if listing else ():
        with suppress(InputError):
            decode(path, 8)
            return
    raise InputError(f"The folder {root} has no readable training image. {discovery.ADVICE}")


def check_server(kit: Kit, key: keys.PrivateKey, hello: Greeting) -> None:
    """Greet the server, and require that it accepts this site's key, clock and release."""
    welcome = _greet(kit, key, hello)
    if not signatures.is_timely(welcome.ahead):
        limits = f"{signatures.MAX_AHEAD} s ahead or {signatures.MAX_BEHIND} s behind"
        how = f"{abs(welcome.ahead):,.0f} s {'ahead of' if welcome.ahead > 0 else 'behind'}"
        raise ClockError(f"This host's clock is {how} the server's, and may be at most {limits}. Set both by NTP.")
    if welcome.release != hello.release:
        releases = f"The server has release {welcome.release} of can-flower, and this site {hello.release}."
        raise ReleaseError(f"{releases} Install the same one.")
    if welcome.site != kit.name:
        raise RejectedError(f"The server knows this key as {welcome.site}'s, but the kit is {kit.name}'s.")
    if welcome.replaced:
        raise ReplacedError(f"Another host has joined as {kit.name}, with the same key, and takes this one's place.")


def _greet(kit: Kit, key: keys.PrivateKey, hello: Greeting) -> Welcome:
    try:
        with httpx.Client(verify=kit.trust(), timeout=SECONDS_TO_ANSWER) as client:
            url = f"https://{kit.address}{greeting.ROUTE}"
            answer = client.post(url, json=hello.model_dump(), headers=signatures.sign(key))
    except httpx.TransportError as error:
        raise _explained(kit, error) from None
    if answer.status_code == httpx.codes.UNAUTHORIZED:
        raise RejectedError(
            f"The server does not accept {kit.name}'s key, {keys.fingerprint(key.public_key())}: it was removed, "
            "or never added. Ask the server's operator."
        )
    try:
        return Welcome.model_validate_json(answer.content)
    except ValidationError:
        found = f"The server at {kit.address} answers with HTTP {answer.status_code}"
        raise ReleaseError(f"{found}, and is not `can-flower serve` of this release, {hello.release}.") from None


def _explained(kit: Kit, error: BaseException) -> ServerError:
    """Turn a failed connection into an error that names its cause."""
    while not isinstance(error, OSError) and (deeper := error.__cause__ or error.__context__):
        error = deeper
    if isinstance(error, ssl.SSLCertVerificationError):
        start = f"The certificate of the server at {kit.address}"
        if error.verify_code in OUT_OF_DATE:
            now = f"this host's clock, which says {datetime.now(UTC):%Y-%m-%d %H:%M} UTC"
            return CertificateError(f"{start} is not valid by {now}. Set the clock, or have the certificate renewed.")
        if error.verify_code in OTHER_NAME:
            return CertificateError(f"{start} is for another name than {kit.address.host}.")
        return CertificateError(f"{start} is not signed by {kit.path / AUTHORITY}. Is this another federation's kit?")
    if isinstance(error, socket.gaierror):
        cause = f"the name {kit.address.host} is not known here."
    elif isinstance(error, ConnectionRefusedError):
        cause = "nothing listens there. Is `can-flower serve` running?"
    elif isinstance(error, TimeoutError):
        cause = f"no answer within {SECONDS_TO_ANSWER} s. Is a firewall in the way?"
    elif isinstance(error, ssl.SSLError):
        cause = f"what listens there does not speak TLS: {error}."
    else:
        cause = f"{error}."
    where = f"the server at {kit.address}, the address in {kit.path / SETTINGS}"
    return UnreachableError(f"Cannot reach {where}: {cause}")
