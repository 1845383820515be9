"""TLS without configuration: a generated certificate authority, and a server certificate that it signs."""

import ipaddress
import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from napari_fedcell.errors import FedcellError
from napari_fedcell.federation.protocol.keys import generate_private_key, load_private_key
from napari_fedcell.utils.storage import write_bytes

CERTIFICATE_VALIDITY = timedelta(days=3650)  # also backwards, so that a wrong clock can be diagnosed
_AUTHORITY_NAME = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "fedcell")])


def issue_certificate(keys_directory: Path, hosts: list[str]) -> str:
    """Write server.pem and server.key for these hosts, and return the authority's certificate."""
    keys_directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    authority_key = _load_or_create_key(keys_directory / "authority.key")
    server_key = _load_or_create_key(keys_directory / "server.key")
    authority = (
        _create_certificate_builder(_AUTHORITY_NAME, authority_key)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(
            x509.KeyUsage(False, False, False, False, False, True, True, False, False), critical=True
        )
    )
    server = (
        _create_certificate_builder(
            x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "fedcell server")]), server_key
        )
        .add_extension(
            x509.SubjectAlternativeName(list(map(_create_alternative_name, hosts))), critical=False
        )
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key()), False)
    )
    for name, builder in {"authority.pem": authority, "server.pem": server}.items():
        write_bytes(
            keys_directory / name,
            builder.sign(authority_key, hashes.SHA256()).public_bytes(serialization.Encoding.PEM),
        )
    return (keys_directory / "authority.pem").read_text()


def check_certificate(certificate: Path, key: Path) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise FedcellError(
            f"Cannot serve with {certificate} and {key}: {error.strerror}. "
            "They must be a certificate chain and its key, both PEM, without a passphrase."
        ) from error


def read_ca_certificate(path: Path) -> str:
    try:
        return (
            x509.load_pem_x509_certificate(path.read_bytes())
            .public_bytes(serialization.Encoding.PEM)
            .decode()
        )
    except (OSError, ValueError) as error:
        raise FedcellError(f"{path} cannot be read as a PEM certificate.") from error


def _load_or_create_key(path: Path) -> ec.EllipticCurvePrivateKey:
    # An existing key is rewritten too: a restored backup or release 0.1.0 may have left it readable.
    write_bytes(path, path.read_bytes() if path.exists() else generate_private_key().encode(), private=True)
    try:
        return load_private_key(path.read_text())
    except ValueError as error:
        raise FedcellError(f"{path} is damaged. Restore it from a backup.") from error


def _create_certificate_builder(
    subject: x509.Name, key: ec.EllipticCurvePrivateKey
) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return x509.CertificateBuilder(
        _AUTHORITY_NAME,
        subject,
        key.public_key(),
        x509.random_serial_number(),
        (now - CERTIFICATE_VALIDITY).replace(tzinfo=None),
        (now + CERTIFICATE_VALIDITY).replace(tzinfo=None),
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _create_alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
