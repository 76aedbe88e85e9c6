"""Turns Java's key and trust stores into Twisted's TLS options, or raises SetupError.

The first bytes tell JKS from PKCS#12, since keytool writes either under any name. JKS is read here because its one
Python library is unmaintained and needs a C compiler.
"""

import hashlib
import hmac
import io
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.types import PrivateKeyTypes
from cryptography.hazmat.primitives.serialization import load_der_private_key, pkcs12
from twisted.internet.ssl import CertificateOptions

from pbtwist.config.files import read_secret
from pbtwist.config.ves import JavaStores
from pbtwist.core.errors import SetupError
from pbtwist.runtime.tls import certificate_options

_JKS_MAGIC = bytes.fromhex("feedfeed")
_JKS_SALT = b"Mighty Aphrodite"
_KEY_ENTRY = 1
_SHA1 = 20


class KeyStore(NamedTuple):
    key: PrivateKeyTypes | None  # If the store has several keys, this is the first.
    chain: list[x509.Certificate]  # The key's certificate comes first, then its issuers.
    trusted: list[x509.Certificate]


def java_options(files: JavaStores) -> CertificateOptions:
    own = read_store(files.key_store, read_secret(files.key_store_password_file))
    trust = read_store(files.trust_store, read_secret(files.trust_store_password_file))
    if own.key is None or not own.chain:
        raise SetupError(f"the key store {files.key_store} holds no private key with a certificate")
    if not trust.trusted:
        raise SetupError(f"the trust store {files.trust_store} holds no certificate")
    return certificate_options(own.key, own.chain, trust.trusted)


def read_store(path: Path, password: str) -> KeyStore:
    try:
        data = path.read_bytes()
        return _read_jks(data, password) if data.startswith(_JKS_MAGIC) else _read_pkcs12(data, password)
    except OSError as error:
        raise SetupError(f"can't read {path}: {error.strerror}") from None
    except ValueError:
        raise SetupError(
            f"can't open {path}: the password is wrong, or it is not a whole PKCS#12 or JKS file"
        ) from None


def _read_pkcs12(data: bytes, password: str) -> KeyStore:
    key, own, others = pkcs12.load_key_and_certificates(data, password.encode())
    chain = [own] if own else []
    while chain and (issuers := [each for each in others if each.subject == chain[-1].issuer and each not in chain]):
        chain.append(issuers[0])
    return KeyStore(key, chain, chain[:1] + others)


def _read_jks(data: bytes, password: str) -> KeyStore:
    secret = password.encode("utf-16-be")
    _verify(secret + _JKS_SALT + data[:-_SHA1], data[-_SHA1:])
    stream = io.BytesIO(data[len(_JKS_MAGIC) :])

    def number(size: int) -> int:
        return int.from_bytes(stream.read(size))

    def certificate() -> x509.Certificate:
        if version > 1:
            stream.read(number(2))  # Skip its type, which is "X.509".
        return x509.load_der_x509_certificate(stream.read(number(4)))

    version = number(4)
    keys, trusted = [], []
    for _ in range(number(4)):
        entry = number(4)
        stream.read(number(2) + 8)  # Skip its alias and date.
        if entry == _KEY_ENTRY:
            sealed = stream.read(number(4))
            chain = [certificate() for _ in range(number(4))]
            keys.append((sealed, chain))
            trusted += chain[:1]
        else:
            trusted.append(certificate())
    return KeyStore(_unseal(keys[0][0], secret), keys[0][1], trusted) if keys else KeyStore(None, [], trusted)


def _unseal(sealed: bytes, secret: bytes) -> PrivateKeyTypes:
    """Decrypt a JKS key.

    It is a DER SEQUENCE {algorithm, OCTET STRING}. The string holds a salt, then the key XORed with a chain of hashes
    that starts from the salt, and then a hash of the key as a check.
    """
    _, rest = _split_der(_split_der(sealed)[0])
    body, _ = _split_der(rest)
    block, cipher, check = body[:_SHA1], body[_SHA1:-_SHA1], body[-_SHA1:]
    pad = b""
    while len(pad) < len(cipher):
        block = hashlib.sha1(secret + block).digest()
        pad += block
    plain = bytes(a ^ b for a, b in zip(cipher, pad, strict=False))
    _verify(secret + plain, check)
    return load_der_private_key(plain, password=None)


def _split_der(data: bytes) -> tuple[bytes, bytes]:
    """Return the content of the first DER value, and the bytes that follow it."""
    _, length = data[:2]
    start = 2
    if length & 0x80:
        start += length & 0x7F
        length = int.from_bytes(data[2:start])
    return data[start : start + length], data[start + length :]


def _verify(data: bytes, digest: bytes) -> None:
    if not hmac.compare_digest(hashlib.sha1(data).digest(), digest):
        raise ValueError("the digest differs")
