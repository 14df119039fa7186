"""A throwaway certificate authority, with certificates for a broker and a client."""

import ipaddress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import rsa
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from tests.services.process import LOOPBACK


@dataclass(frozen=True)
class Certificates:
    """Paths of PEM files."""

    ca: Path
    broker: Path
    """The broker's key and certificate together."""
    client_certificate: Path
    client_key: Path


def make_certificates(directory: Path) -> Certificates:
    directory.mkdir(parents=True, exist_ok=True)
    files = Certificates(*(directory / f"{name}.pem" for name in ("ca", "broker", "client", "client-key")))
    ca_key, broker_key, client_key = (rsa.generate_private_key(65537, 2048) for _ in range(3))
    files.ca.write_bytes(_certificate("ca", ca_key, ca_key))
    files.broker.write_bytes(_pem(broker_key) + _certificate("broker", broker_key, ca_key))
    files.client_certificate.write_bytes(_certificate("client", client_key, ca_key))
    files.client_key.write_bytes(_pem(client_key))
    return files


def _pem(key: rsa.RSAPrivateKey) -> bytes:
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())


def _certificate(name: str, key: rsa.RSAPrivateKey, ca_key: rsa.RSAPrivateKey) -> bytes:
    now = datetime.now(UTC)
    builder = (
        x509.CertificateBuilder()
        .subject_name(x509.Name.from_rfc4514_string(f"CN={name}"))
        .issuer_name(x509.Name.from_rfc4514_string("CN=ca"))
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))
        .not_valid_after(now + timedelta(days=365))
        .add_extension(x509.BasicConstraints(ca=key is ca_key, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(LOOPBACK))]), False)
    )
    return builder.sign(ca_key, hashes.SHA256()).public_bytes(Encoding.PEM)
