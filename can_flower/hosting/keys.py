"""A site's key, in the files that ssh-keygen would write, and files that only their owner can read."""

import hashlib
import os
from pathlib import Path

from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, PublicFormat

from can_flower.errors import InputError

PrivateKey = ec.EllipticCurvePrivateKey
PublicKey = ec.EllipticCurvePublicKey

CURVES = (ec.SECP256R1, ec.SECP384R1, ec.SECP521R1)
MAX_FILE_BYTES = 2**16
ADVICE = "`can-flower federation key FILE` makes one."


def new_key() -> PrivateKey:
    return ec.generate_private_key(ec.SECP256R1())


def write_new(path: Path, data: bytes, *, secret: bool = False) -> None:
    """Write a file that must not exist yet. A secret is never readable by others, even for a moment."""
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600 if secret else 0o644)) as file:
        file.write(data)


def write_private(path: Path, key: PrivateKey, form: PrivateFormat = PrivateFormat.OpenSSH) -> None:
    write_new(path, key.private_bytes(Encoding.PEM, form, NoEncryption()), secret=True)


def public_text(key: PublicKey) -> bytes:
    """Return the content of a key's .pub file."""
    return key.public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH) + b"\n"


def fingerprint(key: PublicKey) -> str:
    return hashlib.sha256(public_text(key)).hexdigest()[:16]


def read_pem(path: Path) -> bytes:
    """Read a key or a certificate, without the byte order mark and the white space that mail and editors add."""
    try:
        with path.open("rb") as file:
            return file.read(MAX_FILE_BYTES).removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n").strip() + b"\n"
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def read_private(path: Path) -> PrivateKey:
    data = read_pem(path)
    load = serialization.load_ssh_private_key if b"OPENSSH" in data else serialization.load_pem_private_key
    try:
        key = load(data, None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not (isinstance(key, PrivateKey) and isinstance(key.curve, CURVES)):
        raise InputError(f"{path} is not a private ECDSA key without a passphrase. {ADVICE}")
    return key


def read_public(path: Path) -> PublicKey:
    data = read_pem(path)
    if b"PRIVATE KEY" in data:
        raise InputError(f"{path} is a private key, which must stay at its site. Give the .pub file.")
    try:
        key = (serialization.load_pem_public_key if b"-----BEGIN" in data else serialization.load_ssh_public_key)(data)
    except (ValueError, UnsupportedAlgorithm):
        key = None
    if not (isinstance(key, PublicKey) and isinstance(key.curve, CURVES)):
        raise InputError(f"{path} is not a public ECDSA key. {ADVICE}")
    return key
