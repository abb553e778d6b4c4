"""Certificates like those of Strimzi's CA, which have no Authority Key Identifier."""

import ipaddress
import ssl
from datetime import UTC, datetime, timedelta

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat


def write_certificates(directory):
    """Returns the path of the CA certificate, and the TLS context of a server on 127.0.0.1."""
    keys = {name: ec.generate_private_key(ec.SECP256R1()) for name in ("authority", "server")}
    extensions = {
        "authority": x509.BasicConstraints(ca=True, path_length=0),
        "server": x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]),
    }
    now = datetime.now(UTC)
    day = timedelta(days=1)
    for name, key in keys.items():
        issuer, subject = (x509.Name.from_rfc4514_string(f"CN={common_name}") for common_name in ("authority", name))
        builder = x509.CertificateBuilder(issuer, subject, key.public_key(), len(name), now - day, now + day)
        certificate = builder.add_extension(extensions[name], True).sign(keys["authority"], hashes.SHA256())
        (directory / f"{name}.pem").write_bytes(certificate.public_bytes(Encoding.PEM))
        (directory / f"{name}.key").write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / "server.pem", directory / "server.key")
    return str(directory / "authority.pem"), context


def enable_strict_verification(monkeypatch):
    """Sets VERIFY_X509_STRICT on every default TLS context, as Python does since 3.13."""
    create_default_context = ssl.create_default_context

    def create_strict_context(*args, **kwargs):
        context = create_default_context(*args, **kwargs)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", create_strict_context)
