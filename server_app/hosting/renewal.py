"""The server's certificate while it is in use: its checks, the warnings before it ends, and taking up a new one."""

import ssl
from datetime import UTC, date, datetime, timedelta

from can_flower.console import say, warn
from can_flower.errors import InputError
from can_flower.hosting import kit as files
from can_flower.hosting.kit import Kit
from server_app.hosting import certificates

NOTICE = timedelta(days=30)
RENEW = "Run: can-flower federation renew"


class ServedCertificate:
    """Keeps a running server's TLS context in step with its kit."""

    def __init__(self, kit: Kit, context: ssl.SSLContext) -> None:
        self.kit, self.context = kit, context
        self._expires = expiry(kit)
        self._loaded = (kit.path / files.CERTIFICATE).read_bytes()
        self._warned: date | None = None

    def follow(self) -> None:
        """Take up a renewed certificate, and warn once a day of one that is near its end."""
        if self._loaded != (present := (self.kit.path / files.CERTIFICATE).read_bytes()):
            _load(self.kit, self.context)
            self._loaded, self._expires, self._warned = present, expiry(self.kit), None
            say(f"Serving a new certificate, which lasts until {self._expires:%Y-%m-%d}.")
        if self._warned != (today := datetime.now(UTC).date()):
            self._warned = today
            warn_of_expiry(self.kit, self._expires)


def require_usable(kit: Kit) -> None:
    """Refuse a certificate that is for another address, has expired, or does not fit the server's key."""
    path = kit.path / files.CERTIFICATE
    certificate = certificates.read_certificate(path)
    kit.trust()
    if not certificates.is_for(certificate, kit.address):
        raise InputError(f"{path} is not for {kit.address.host}. {RENEW} {kit.path}")
    if certificate.not_valid_after_utc < datetime.now(UTC):
        raise InputError(_notice(kit, certificate.not_valid_after_utc))
    _load(kit, ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))


def expiry(kit: Kit) -> datetime:
    return certificates.read_certificate(kit.path / files.CERTIFICATE).not_valid_after_utc


def warn_of_expiry(kit: Kit, expires: datetime) -> None:
    """Warn, with the remedy, if the certificate's end is near or past."""
    if expires < datetime.now(UTC) + NOTICE:
        warn(_notice(kit, expires))


def _notice(kit: Kit, expires: datetime) -> str:
    verb = "expired" if expires < datetime.now(UTC) else "expires"
    return f"{kit.path / files.CERTIFICATE} {verb} on {expires:%Y-%m-%d}. {RENEW} {kit.path}"


def _load(kit: Kit, context: ssl.SSLContext) -> None:
    try:
        context.load_cert_chain(kit.path / files.CERTIFICATE, kit.path / files.SERVER_KEY)
    except OSError as error:
        raise InputError(f"Cannot use {kit.path / files.SERVER_KEY} with {files.CERTIFICATE}: {error}") from None
