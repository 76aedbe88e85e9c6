"""The handshakes run in memory, with no socket."""

import codecs
import ssl
from contextlib import suppress

import pytest

from pbtwist.client import Sender, SendError
from pbtwist.core.errors import SetupError
from pbtwist.runtime.client_tls import client_context, wrong_name
from testbed.certificates import Authority


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path)


def shake_hands(context, host, server_files):
    server_context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server_context.load_cert_chain(*server_files)
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = context.wrap_bio(down, up, server_hostname=host)
    for end in (client, server_context.wrap_bio(up, down, server_side=True)):
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    client.do_handshake()


@pytest.mark.parametrize("host", ["a.example", "b.wild.example", "127.0.0.1"])
def test_a_listed_name_is_accepted(authority, host):
    server = authority.issue("server", hosts=("a.example", "*.wild.example", "127.0.0.1"))
    shake_hands(client_context(authority.cert, None, None), host, server)


@pytest.mark.parametrize("host", ["other.example", "127.0.0.2", "common.example"])
def test_any_other_name_is_refused_even_the_common_name(authority, host):
    server = authority.issue("common.example", hosts=("127.0.0.1",))
    with pytest.raises(ssl.SSLError) as refused:
        shake_hands(client_context(authority.cert, None, None), host, server)
    assert wrong_name(refused.value, host) == f"the server's certificate is not for {host}"


def test_an_unknown_authority_is_not_taken_for_a_wrong_name(authority):
    with pytest.raises(ssl.SSLCertVerificationError) as refused:
        shake_hands(client_context(None, None, None), "localhost", authority.issue("server"))
    assert wrong_name(refused.value, "localhost") is None


def test_an_intermediate_authority_or_the_servers_own_certificate_can_be_trusted_alone(authority, tmp_path):
    issuing = Authority(tmp_path, "issuing", parent=authority)
    server, other = issuing.issue("server"), authority.issue("other")
    for trusted in (issuing.cert, server[0]):
        shake_hands(client_context(trusted, None, None), "localhost", server)
        with pytest.raises(ssl.SSLCertVerificationError):
            shake_hands(client_context(trusted, None, None), "localhost", other)


def test_authorities_saved_on_windows_and_joined(authority, tmp_path):
    files = (Authority(tmp_path, "other").cert, authority.cert)
    joined = b"".join(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n") for file in files)
    (tmp_path / "both.pem").write_bytes(joined)
    assert len(client_context(tmp_path / "both.pem", None, None).get_ca_certs()) == 2


def test_a_file_that_cannot_be_used_is_named(authority, tmp_path):
    (cert, key), (_, other_key) = authority.issue("one"), authority.issue("other")
    (old_mac := tmp_path / "mac.pem").write_bytes(key.read_bytes().replace(b"\n", b"\r"))
    for files, words in [
        ((None, cert, old_mac), "mac.pem ends its lines with CR alone"),
        ((tmp_path / "nowhere", None, None), "can't read .*nowhere: No such file"),
        ((key, None, None), "one.key holds no PEM certificate"),
        ((None, cert, tmp_path), "can't read .*: Is a directory"),
        ((None, cert, other_key), "one.pem and .*other.key are not a PEM certificate and its unencrypted key"),
    ]:
        with pytest.raises(SetupError, match=words):
            client_context(*files)
    with pytest.raises(SendError, match="holds no PEM certificate"):
        Sender("localhost", ca=key)
