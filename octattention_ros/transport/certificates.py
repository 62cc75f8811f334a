"""Creates a fleet's certificate authority, and the TLS credentials of its machines."""

import datetime
import ipaddress
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from octattention_ros.settings import require_value
from octattention_ros.transport.zenoh_settings import (
    AUTHORITY_FILE,
    CERTIFICATE_FILE,
    KEY_FILE,
    MEMBER_COMMON_NAME,
)

AUTHORITY_KEY_FILE = "authority-key.pem"
_AUTHORITY_VALIDITY_DAYS = 30 * 365
# A robot without a real-time clock starts in 1970, and must still accept its peer.
_VALIDITY_START = datetime.datetime(1970, 1, 1, tzinfo=datetime.timezone.utc)
_NAME_PATTERN = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,63}")
_HOST_NAME_PATTERN = re.compile(r"[A-Za-z0-9_.-]+")


def create_certificates(
    directory: Path, hosts_by_name: Mapping[str, Sequence[str]], validity_days: int = 3650
) -> list[Path]:
    """Write `directory`/NAME for each machine, and return these directories.

    A machine's hosts are the DNS names and IP addresses at which others connect to it. One without
    hosts cannot accept connections. An authority that `directory` already has is used again.
    """
    is_valid = 0 < validity_days <= _AUTHORITY_VALIDITY_DAYS
    require_value(is_valid, "days", f"from 1 to {_AUTHORITY_VALIDITY_DAYS}", validity_days)
    alternative_names = {}
    for name, hosts in hosts_by_name.items():
        is_valid = bool(_NAME_PATTERN.fullmatch(name))
        require_value(is_valid, "a machine's name", "up to 64 letters, digits, _ and -", name)
        if (directory / name).exists():
            raise ValueError(f"{directory / name} exists already; delete it to issue a new one")
        alternative_names[name] = list(map(_parse_host, hosts))
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    authority, authority_key = _load_or_create_authority(directory)
    for name, subject_hosts in alternative_names.items():
        key = ec.generate_private_key(ec.SECP256R1())
        usages = [ExtendedKeyUsageOID.CLIENT_AUTH]
        subject = _create_name(MEMBER_COMMON_NAME, name)
        builder = _create_builder(subject, key, validity_days).issuer_name(authority.subject)
        if subject_hosts:
            usages.append(ExtendedKeyUsageOID.SERVER_AUTH)
            extension = x509.SubjectAlternativeName(subject_hosts)
            builder = builder.add_extension(extension, critical=False)
        builder = builder.add_extension(x509.ExtendedKeyUsage(usages), critical=False)
        (directory / name).mkdir(mode=0o700)
        _write_key(directory / name / KEY_FILE, key)
        certificate = builder.sign(authority_key, hashes.SHA256())
        _write_certificate(directory / name / CERTIFICATE_FILE, certificate)
        _write_certificate(directory / name / AUTHORITY_FILE, authority)
    return [directory / name for name in hosts_by_name]


def _parse_host(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host.strip("[]")))
    except ValueError:
        is_valid = bool(_HOST_NAME_PATTERN.fullmatch(host))
        require_value(is_valid, "a host", "a DNS name or an IP address, without a port", host)
        return x509.DNSName(host)


def _load_or_create_authority(
    directory: Path,
) -> tuple[x509.Certificate, ec.EllipticCurvePrivateKey]:
    certificate_path, key_path = directory / AUTHORITY_FILE, directory / AUTHORITY_KEY_FILE
    if not (certificate_path.exists() or key_path.exists()):
        key = ec.generate_private_key(ec.SECP256R1())
        name = _create_name("octattention fleet", "authority")
        builder = _create_builder(name, key, _AUTHORITY_VALIDITY_DAYS).issuer_name(name)
        builder = builder.add_extension(x509.BasicConstraints(True, 0), critical=True)
        _write_key(key_path, key)
        _write_certificate(certificate_path, builder.sign(key, hashes.SHA256()))
    stored_key = serialization.load_pem_private_key(key_path.read_bytes(), None)
    if not isinstance(stored_key, ec.EllipticCurvePrivateKey):
        raise ValueError(f"{key_path} must hold an elliptic-curve key")
    return x509.load_pem_x509_certificate(certificate_path.read_bytes()), stored_key


def _create_name(common_name: str, unit_name: str) -> x509.Name:
    values = {NameOID.COMMON_NAME: common_name, NameOID.ORGANIZATIONAL_UNIT_NAME: unit_name}
    return x509.Name([x509.NameAttribute(*item) for item in values.items()])


def _create_builder(
    subject: x509.Name, key: ec.EllipticCurvePrivateKey, validity_days: int
) -> x509.CertificateBuilder:
    now = datetime.datetime.now(datetime.timezone.utc)
    return (
        x509.CertificateBuilder(
            subject_name=subject,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
        )
        .not_valid_before(_VALIDITY_START)
        .not_valid_after(now + datetime.timedelta(validity_days))
    )


def _write_certificate(path: Path, certificate: x509.Certificate) -> None:
    path.write_bytes(certificate.public_bytes(serialization.Encoding.PEM))


def _write_key(path: Path, key: ec.EllipticCurvePrivateKey) -> None:
    """Create `path` so that only its owner can read it."""
    data = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
        file.write(data)
