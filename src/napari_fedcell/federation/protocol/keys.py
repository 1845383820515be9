"""A lab's key, and the signed headers that Flower's Fleet service and the gateway both check."""

from base64 import b64decode, b64encode
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import cast

from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

PUBLIC_KEY_HEADER = "flwr-public-key"
TIMESTAMP_HEADER = "flwr-timestamp"
SIGNATURE_HEADER = "flwr-signature"
# Flower takes signatures from 5 s in the future to 305 s in the past. Backdating them by half of that
# makes the tolerated clock skew symmetric.
MAX_CLOCK_SKEW = timedelta(seconds=150)
_ALGORITHM = ec.ECDSA(hashes.SHA256())


def generate_private_key() -> str:
    key = ec.generate_private_key(ec.SECP256R1())
    encoding = serialization.Encoding.PEM
    key_format = serialization.PrivateFormat.PKCS8
    return key.private_bytes(encoding, key_format, serialization.NoEncryption()).decode()


def load_private_key(pem: str) -> ec.EllipticCurvePrivateKey:
    return cast(ec.EllipticCurvePrivateKey, serialization.load_pem_private_key(pem.encode(), None))


def encode_public_key(key: ec.EllipticCurvePrivateKey) -> str:
    pem = key.public_key().public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    )
    return b64encode(pem).decode()


def sign_content(key: ec.EllipticCurvePrivateKey, content: bytes) -> bytes:
    return key.sign(content, _ALGORITHM)


def verify_signature(encoded_public_key: str, signature: bytes, content: bytes) -> None:
    """Raise ValueError unless `signature` is that of `sign_content` with this key."""
    try:
        key = serialization.load_pem_public_key(b64decode(encoded_public_key, validate=True))
        if not isinstance(key, ec.EllipticCurvePublicKey):
            raise TypeError
        key.verify(signature, content, _ALGORITHM)
    except (TypeError, InvalidSignature, UnsupportedAlgorithm) as error:
        raise ValueError("invalid signature") from error


def create_signed_headers(key: ec.EllipticCurvePrivateKey) -> dict[str, str]:
    timestamp = (datetime.now(UTC) - MAX_CLOCK_SKEW).isoformat()
    signature = b64encode(sign_content(key, timestamp.encode())).decode()
    return {
        PUBLIC_KEY_HEADER: encode_public_key(key),
        TIMESTAMP_HEADER: timestamp,
        SIGNATURE_HEADER: signature,
    }


def verify_signed_headers(headers: Mapping[str, str]) -> timedelta:
    """Return the signer's clock skew, positive if ahead. Raise ValueError if the signature is invalid."""
    try:
        signature = b64decode(headers[SIGNATURE_HEADER])
        verify_signature(headers[PUBLIC_KEY_HEADER], signature, headers[TIMESTAMP_HEADER].encode())
        return datetime.fromisoformat(headers[TIMESTAMP_HEADER]) - datetime.now(UTC) + MAX_CLOCK_SKEW
    except (KeyError, TypeError) as error:
        raise ValueError("missing or invalid signature") from error
