"""What the clients trust. But for those of Kafka, the handshakes run in memory, with no socket."""

import codecs
import socket
import ssl
from contextlib import suppress

import pytest
from confluent_kafka import Producer

from pbtwist.client import Sender, SendError
from pbtwist.config.kafka import KafkaSettings
from pbtwist.config.sections import ClientTls
from pbtwist.core.errors import SetupError
from pbtwist.runtime.client_tls import client_context, wrong_name
from pbtwist.runtime.kafka import Cluster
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


def kafka_trusts(ca, server_files):
    """Have librdkafka shake hands with a server of that certificate, and say whether it went on to make a request."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*server_files)
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(30)
        cluster = Cluster.of(KafkaSettings(brokers=(f"127.0.0.1:{server.getsockname()[1]}",), tls=ClientTls(ca=ca)))
        producer = Producer(cluster.options | {"bootstrap.servers": cluster.brokers})
        try:
            with context.wrap_socket(server.accept()[0], server_side=True) as connection:
                return b"pbtwist" in connection.recv(1000)
        except (ssl.SSLError, ConnectionError):
            return False
        finally:
            producer.close()


def test_kafka_too_can_trust_an_intermediate_authority_alone(authority, tmp_path):
    issuing = Authority(tmp_path, "issuing", parent=authority)
    server, other = issuing.issue("server"), authority.issue("other")
    (chain := tmp_path / "chain.pem").write_bytes(server[0].read_bytes() + issuing.cert.read_bytes())
    assert kafka_trusts(authority.cert, (chain, server[1]))
    assert kafka_trusts(issuing.cert, server)
    assert not kafka_trusts(issuing.cert, other)
    assert not kafka_trusts(issuing.cert, issuing.issue("elsewhere", hosts=("elsewhere.example",)))
    assert not kafka_trusts(issuing.cert, issuing.issue("expired", days=-1))


def test_kafka_reads_authorities_saved_on_windows_and_keeps_them_when_the_file_goes(authority, tmp_path):
    files = (Authority(tmp_path, "other").cert, authority.cert)
    joined = b"".join(codecs.BOM_UTF8 + file.read_bytes().replace(b"\n", b"\r\n") for file in files)
    (both := tmp_path / "both.pem").write_bytes(joined)
    assert kafka_trusts(both, authority.issue("server"))
    settings = KafkaSettings(brokers=("localhost",), tls=ClientTls(ca=both))
    cluster = Cluster.of(settings)
    assert cluster == Cluster.of(settings)
    both.unlink()
    Producer(cluster.options).close()


def test_kafka_trusts_a_root_on_a_system_without_files_in_memory(authority, tmp_path, monkeypatch):
    monkeypatch.delattr("os.memfd_create")
    assert kafka_trusts(authority.cert, authority.issue("server"))
    assert not kafka_trusts(authority.cert, Authority(tmp_path, "other").issue("stranger"))
