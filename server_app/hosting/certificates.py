"""The federation's own authority, and the server's certificate."""

import ipaddress
import secrets
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.serialization import Encoding

from can_flower.errors import InputError
from can_flower.hosting import keys
from can_flower.hosting.kit import LOOPBACK, Address

AUTHORITY_DAYS, SERVER_DAYS = 7300, 825


def new_authority(key: keys.PrivateKey) -> bytes:
    """Return the self-signed certificate of a new authority."""
    name = _name(f"can-flower authority {secrets.token_hex(4)}")
    usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)  # It signs certificates.
    builder = _builder(name, name, key.public_key(), AUTHORITY_DAYS).add_extension(usage, critical=True)
    return _signed(builder.add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True), key)


def new_certificate(
    address: Address, key: keys.PublicKey, authority: x509.Certificate, signer: keys.PrivateKey
) -> bytes:
    """Return the server's certificate, for its address and for loopback, where its own host's commands reach it."""
    public = x509.IPAddress(address.ip) if address.ip else x509.DNSName(address.host)
    names = dict.fromkeys([public, x509.IPAddress(ipaddress.ip_address(LOOPBACK))])
    builder = _builder(_name("can-flower server"), authority.subject, key, SERVER_DAYS)
    for extension in (
        x509.SubjectAlternativeName(names),
        x509.BasicConstraints(ca=False, path_length=None),
        x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.SERVER_AUTH]),
        x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
    ):
        builder = builder.add_extension(extension, critical=False)
    return _signed(builder, signer)


def read_certificate(path: Path) -> x509.Certificate:
    try:
        return x509.load_pem_x509_certificate(keys.read_pem(path))
    except ValueError:
        raise InputError(f"{path} is not a certificate.") from None


def is_for(certificate: x509.Certificate, address: Address) -> bool:
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    return (address.ip or address.host) in [name.value for name in names]


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, text)])


def _builder(subject: x509.Name, issuer: x509.Name, key: keys.PublicKey, days: int) -> x509.CertificateBuilder:
    """Begin a certificate. It is valid from two days ago, so that a site with a slow clock can be told of that."""
    now = datetime.now(UTC)
    start, end = now - timedelta(days=2), now + timedelta(days=days)
    builder = x509.CertificateBuilder(issuer, subject, key, x509.random_serial_number(), start, end)
    return builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)


def _signed(builder: x509.CertificateBuilder, key: keys.PrivateKey) -> bytes:
    return builder.sign(key, hashes.SHA256()).public_bytes(Encoding.PEM)
