"""A listener's TLS, against the standard library's client. The handshakes run in memory."""

import ssl
from contextlib import suppress

import pytest
from twisted.internet.protocol import Factory
from twisted.internet.testing import AccumulatingProtocol, StringTransport
from twisted.protocols.tls import TLSMemoryBIOFactory

from pbtwist.config.sections import ServerTls
from pbtwist.runtime.client_tls import client_context
from pbtwist.runtime.tls import server_options
from testbed.certificates import Authority


@pytest.fixture
def root(tmp_path):
    return Authority(tmp_path)


def send(root, client_ca=None, client_files=(None, None)):
    """Shake hands and write a word. Return what the server has read, and what it has sent after the handshake."""
    cert, key = root.issue("server")
    factory, inner, wire = Factory.forProtocol(lambda: inner), AccumulatingProtocol(), StringTransport()
    factory.protocolConnectionMade = None
    options = server_options(ServerTls(cert=cert, key=key, client_ca=client_ca))
    server = TLSMemoryBIOFactory(options, False, factory).buildProtocol(None)
    server.makeConnection(wire)
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = client_context(root.cert, *client_files).wrap_bio(down, up, server_hostname="localhost")
    with suppress(ssl.SSLWantReadError):
        client.do_handshake()
    server.dataReceived(up.read())
    down.write(wire.value())
    wire.clear()
    client.write(b"word")
    server.dataReceived(up.read())
    return inner.data, wire.value()


def test_a_sender_that_never_reads_is_sent_nothing(root):
    """If it closed its socket with a session ticket unread, its kernel would drop all that it had yet to send."""
    assert send(root) == (b"word", b"")


def test_an_intermediate_authority_admits_its_own_clients_and_no_others(root, tmp_path):
    issuing = Authority(tmp_path, "issuing", parent=root)
    assert send(root, issuing.cert, issuing.issue("own")) == (b"word", b"")
    for files in (root.issue("other"), Authority(tmp_path, "sibling", parent=root).issue("cousin"), (None, None)):
        assert send(root, issuing.cert, files)[0] == b""
