"""A server's PEM files, as Twisted's TLS options."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from cryptography import x509
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from OpenSSL import SSL, crypto
from twisted.internet import ssl

from pbtwist.config.files import read_text
from pbtwist.config.sections import ServerTls
from pbtwist.core.errors import SetupError


def read_certificates(path: Path) -> list[x509.Certificate]:
    try:
        return x509.load_pem_x509_certificates(read_text(path).encode())
    except ValueError:
        raise SetupError(f"{path} holds no PEM certificate") from None


def server_options(files: ServerTls, protocols: Sequence[bytes] = ()) -> ssl.CertificateOptions:
    """`protocols` are offered by ALPN."""
    chain = read_certificates(files.cert)
    key_file = files.key or files.cert
    try:
        key = load_pem_private_key(read_text(key_file).encode(), password=None)
    except (ValueError, TypeError):
        raise SetupError(f"{key_file} holds no PEM private key, or one that needs a password") from None
    return certificate_options(key, chain, read_certificates(files.client_ca) if files.client_ca else None, protocols)


def certificate_options(
    key: object,
    chain: Sequence[x509.Certificate],
    client_authorities: Sequence[x509.Certificate] | None,
    protocols: Sequence[bytes] = (),
) -> ssl.CertificateOptions:
    """Make a server's options. With `client_authorities`, a client must show a certificate that one of them signed."""
    own, *intermediates = map(crypto.X509.from_cryptography, chain)
    trusted = [ssl.Certificate(crypto.X509.from_cryptography(each)) for each in client_authorities or ()]
    options = ssl.CertificateOptions(
        privateKey=crypto.PKey.from_cryptography_key(key),  # type: ignore[arg-type]
        certificate=own,
        extraCertChain=intermediates,
        trustRoot=None if client_authorities is None else ssl.trustRootFromCertificates(trusted),
        acceptableProtocols=protocols or None,
    )
    try:
        store: Any = options.getContext().get_cert_store()
    except SSL.Error as error:
        raise SetupError(
            f"can't use the certificate for {chain[0].subject.rfc4514_string()} with its key: {error}"
        ) from None
    store.set_flags(crypto.X509StoreFlags.PARTIAL_CHAIN)  # Otherwise an authority would count only if it is a root.
    return options


def check_certificate(files: ServerTls) -> str:
    """Say how long the certificate is valid, or raise SetupError if it is not valid now."""
    certificate = read_certificates(files.cert)[0]
    first, last = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if not first <= datetime.now(UTC) <= last:
        raise SetupError(f"{files.cert} is valid only from {first:%Y-%m-%d} to {last:%Y-%m-%d}; get a new one")
    return f"{certificate.subject.rfc4514_string()} matches its key, and is valid until {last:%Y-%m-%d}"
