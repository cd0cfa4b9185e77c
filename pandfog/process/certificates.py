"""Self-signed TLS certificates, which the other side is given or pins."""

from collections.abc import Sequence
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec


def self_signed(common_name: str, hosts: Sequence[str] = ()) -> tuple[bytes, bytes]:
    """Make a certificate and its key, as PEM. It is valid from yesterday, since clocks differ."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string(f"CN={common_name}")
    start = datetime.now(UTC) - timedelta(days=1)
    builder = x509.CertificateBuilder(
        name,
        name,
        key.public_key(),
        x509.random_serial_number(),
        start,
        start + timedelta(days=7300),
    )
    if hosts:
        builder = builder.add_extension(
            x509.SubjectAlternativeName(map(_general_name, hosts)), critical=False
        )
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return builder.sign(key, hashes.SHA256()).public_bytes(pem), secret


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(host))
    except ValueError:
        return x509.DNSName(host)
