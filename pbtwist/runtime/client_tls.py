"""Sets up TLS for the Senders, the command line and Cassandra, with the standard library alone.

The server's name is always verified, and it must be among the certificate's subject alternative names. A common name
is not enough. Any certificate in `ca` is trusted, be it a root, an intermediate authority or the server's own.
"""

import re
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pbtwist.core.errors import SetupError

_WRONG_NAME = (62, 64)
"""These are OpenSSL's X509_V_ERR_HOSTNAME_MISMATCH and X509_V_ERR_IP_ADDRESS_MISMATCH, which `ssl` does not name."""


def client_context(
    ca: Path | str | None, cert: Path | str | None, key: Path | str | None, password: str | None = None
) -> ssl.SSLContext:
    """Return a context that trusts `ca`, or else the system's authorities, and shows `cert` to a server that asks.

    If the key is encrypted and `password` is None, OpenSSL asks for it on the terminal. A file that can't be used
    raises SetupError.
    """
    with _loading([ca], f"{ca} holds no PEM certificate"):
        context = ssl.create_default_context(cafile=ca)
    context.hostname_checks_common_name = False
    # Python 3.13 changed both defaults. Its strict checks refuse many certificates from keytool and `openssl req`.
    context.verify_flags = context.verify_flags & ~ssl.VERIFY_X509_STRICT | ssl.VERIFY_X509_PARTIAL_CHAIN
    if cert:
        with _loading([cert, key], f"{cert} and {key or cert} are not a PEM certificate and its unencrypted key"):
            context.load_cert_chain(cert, key, password)
    return context


def wrong_name(error: OSError, host: str | None) -> str | None:
    """If a handshake failed because the server's certificate is for another name, return a sentence that says so."""
    is_wrong = isinstance(error, ssl.SSLCertVerificationError) and error.verify_code in _WRONG_NAME
    return f"the server's certificate is not for {host}" if is_wrong else None


@contextmanager
def _loading(paths: list[Path | str | None], if_invalid: str) -> Iterator[None]:
    """OpenSSL's errors name no file, so each file is opened here first."""
    files = [Path(each) for each in paths if each]
    try:
        for path in files:
            path.open("rb").close()
        yield
    except OSError as error:
        if error.filename:
            raise SetupError(f"can't read {error.filename}: {error.strerror}") from None
        for path in filter(Path.is_file, files):
            if re.search(rb"-----\r[^\r\n]", path.read_bytes()):
                raise SetupError(f"{path} ends its lines with CR alone; save it with LF or CRLF") from None
        raise SetupError(if_invalid) from None
