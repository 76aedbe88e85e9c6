"""TLS from Java's stores on the way in, and SASL and TLS on the way to Kafka."""

import ssl
import subprocess

import pytest
from cryptography import x509

from pbtwist.config.settings import load_config
from pbtwist.core.errors import SetupError
from pbtwist.hv_ves.keystores import read_store
from pbtwist.runtime.kafka import Cluster, check_topics
from testbed.certificates import Authority
from testbed.collector import free_port
from testbed.hv_ves import HvVes, java_stores, stream
from testbed.kafka import PASSWORD, USER
from tests.ves.support import events, reach, send, values, wire


def client(trusting, identity=None):
    context = ssl.create_default_context(cafile=trusting.cert)
    if identity:
        context.load_cert_chain(*identity)
    return context


@pytest.mark.parametrize("kind", ["PKCS12", "JKS"])
def test_only_a_trusted_client_gets_through_and_on_to_kafka_as_the_chart_logs_in(kind, kafka, tmp_path):
    ours, theirs = Authority(tmp_path, "ours"), Authority(tmp_path, "theirs")
    topic = kafka.create_topic()
    if kind == "JKS":
        jaas = (
            f'org.apache.kafka.common.security.scram.ScramLoginModule required username="{USER}" password="{PASSWORD}";'
        )
        env, login = {"USE_SCRAM": "true", "JAAS_CONFIG": jaas}, {}
    else:
        env, login = {"SECRET": PASSWORD}, {"aaf_credentials": {"username": USER, "password": "${SECRET}"}}
    streams = {"perf3gpp": stream("${BROKERS}", topic, **login)}
    settings = java_stores(tmp_path, ours, kind)
    assert (tmp_path / "cert.jks").read_bytes().startswith(b"\xfe\xed\xfe\xed") == (kind == "JKS")

    pinned = theirs.issue("pinned")  # Java trusts a certificate in the store, whoever signed it
    keytool = (
        f"keytool -importcert -noprompt -alias pinned -file {pinned[0]} -keystore trust.jks -storepass:file store.pass"
    )
    subprocess.run(keytool.split(), cwd=tmp_path, check=True, capture_output=True)

    with HvVes(tmp_path, streams, settings, env | {"BROKERS": kafka.sasl}) as collector:
        for stranger in (None, client(ours), client(ours, theirs.issue("stranger"))):
            send(collector, wire(events(100)), tls=stranger)
        reach(collector, 3, "pbtwist_connections_refused_total", reason="tls")
        trusted, good = client(ours, ours.issue("function")), events(101)
        for event in good[1:]:  # one frame, and close at once
            send(collector, wire([event]), tls=trusted)
        send(collector, wire(good[:1]), tls=client(ours, pinned))
        reach(collector, 101, "hvves_messages_sent_total", timeout=15)
        assert values(kafka, topic) == sorted(good)
        assert "s3cret" not in collector.log

    store = read_store(tmp_path / "cert.jks", "store-s3cret")
    assert store.chain == [
        x509.load_pem_x509_certificate(each.read_bytes()) for each in (tmp_path / "collector.pem", ours.cert)
    ]
    (tmp_path / "cut.jks").write_bytes((tmp_path / "cert.jks").read_bytes()[:-30])
    for file, password in (("cert.jks", "wrong"), ("cut.jks", "store-s3cret"), ("ours.pem", "store-s3cret")):
        with pytest.raises(SetupError, match=f"{file}: the password is wrong, or"):
            read_store(tmp_path / file, password)


@pytest.fixture
def ways(kafka, tmp_path):
    """Keys of a `[kafka]` table."""
    (tmp_path / "right.pass").write_text(PASSWORD + "\r\n")
    (tmp_path / "wrong.pass").write_text("wrong-s3cret")
    cert, key = kafka.authority.issue("producer")
    ca, login = f"tls.ca = '{kafka.authority.cert}'", f"user = '{USER}', password_file = 'right.pass'"
    return {
        "plain": f"brokers = ['{kafka.sasl}'], {login}, mechanism = 'PLAIN'",
        "scram256": f"brokers = ['{kafka.sasl}'], {login}, mechanism = 'SCRAM-SHA-256'",
        "scram512_tls": f"brokers = ['{kafka.sasl_tls}'], {login}, {ca}",
        "mutual_tls": f"brokers = ['{kafka.tls}'], {ca}, tls.cert = '{cert}', tls.key = '{key}'",
        "bad_password": f"brokers = ['{kafka.sasl}'], {login.replace('right', 'wrong')}",
        "bad_authority": f"brokers = ['{kafka.sasl_tls}'], {login}, tls.ca = '{Authority(tmp_path).cert}'",
        "bad_key": f"brokers = ['{kafka.tls}'], tls.cert = '{cert}', tls.key = '{kafka.authority.issue('other')[1]}'",
    }


def test_each_route_reaches_kafka_in_its_own_way_though_all_share_a_topic(ways, kafka, start):
    topic, port = kafka.create_topic(), free_port()
    del ways["bad_key"]
    config = "".join(
        f"ves.domains.{name} = {{topic = '{topic}', kafka = {{{way}, timeout = '2s'}}}}\n" for name, way in ways.items()
    )
    collector = start("--ves-port", port, config=config)
    sent = {name: events(10, name) for name in ways}
    send(collector, wire(*sent.values()), port)
    reach(collector, 40, "hvves_messages_sent_total")
    collector.wait_for_log("Authentication failed")
    collector.wait_for_log("certificate verify failed")
    assert values(kafka, topic) == sorted(event for name in ways if "bad" not in name for event in sent[name])
    assert "s3cret" not in collector.log


def test_check_says_what_it_found_or_what_to_fix(ways, kafka, tmp_path):
    topic = kafka.create_topic()

    def outcome(way, topic=topic, timeout=20):
        (tmp_path / "pbtwist.toml").write_text(
            f"kafka = {{{way}}}\nves = {{default_routes = false, domains.a.topic = '{topic}'}}"
        )
        try:
            return check_topics(Cluster.of(load_config(tmp_path / "pbtwist.toml").kafka), [topic], timeout)
        except SetupError as error:
            return f"error: {error}"

    assert outcome(ways["mutual_tls"]) == f"Kafka at {kafka.tls} has {topic}"
    assert outcome(ways["plain"], "absent") == f"error: on Kafka at {kafka.sasl}, the topic absent does not exist"
    assert "Authentication failed" in outcome(ways["bad_password"], timeout=1.5)
    assert "Connection refused" in outcome(f"brokers = ['127.0.0.1:{free_port()}']", timeout=0.5)
    assert outcome(ways["bad_key"]).startswith("error: can't use the TLS files for Kafka")
