"""How a SuperNode signs its requests: with the time, in three headers."""

from base64 import b64decode, b64encode
from collections.abc import Mapping
from datetime import UTC, datetime

from flwr.common.constant import SYSTEM_TIME_TOLERANCE, TIMESTAMP_HEADER, TIMESTAMP_TOLERANCE
from flwr.supercore.constant import FLEET_HTTP_PUBLIC_KEY_HEADER, FLEET_HTTP_SIGNATURE_HEADER
from flwr.supercore.primitives.asymmetric import public_key_to_bytes, sign_message, verify_signature

from can_flower.hosting.keys import PrivateKey, PublicKey

MAX_AHEAD, MAX_BEHIND = SYSTEM_TIME_TOLERANCE, TIMESTAMP_TOLERANCE
"""The seconds by which a site's clock may differ from the server's."""


def sign(key: PrivateKey) -> dict[str, str]:
    """Return the headers that sign a request made now."""
    time = datetime.now(UTC).isoformat()
    signature = b64encode(sign_message(key, time.encode())).decode()
    return {
        FLEET_HTTP_PUBLIC_KEY_HEADER: identity(key.public_key()),
        FLEET_HTTP_SIGNATURE_HEADER: signature,
        TIMESTAMP_HEADER: time,
    }


def identity(key: PublicKey) -> str:
    """Return a public key as a request's header spells it."""
    return b64encode(public_key_to_bytes(key)).decode()


def claimed_identity(headers: Mapping[str, str]) -> str:
    return headers.get(FLEET_HTTP_PUBLIC_KEY_HEADER, "")


def seconds_ahead(headers: Mapping[str, str], key: PublicKey) -> float | None:
    """Return how far the signer's clock is ahead of ours, or ``None`` if this key did not sign the request."""
    try:
        time = headers[TIMESTAMP_HEADER]
        if verify_signature(key, time.encode(), b64decode(headers[FLEET_HTTP_SIGNATURE_HEADER])):
            return (datetime.fromisoformat(time) - datetime.now(UTC)).total_seconds()
    except (KeyError, TypeError, ValueError):
        pass
    return None


def is_timely(ahead: float) -> bool:
    return -MAX_BEHIND < ahead < MAX_AHEAD
