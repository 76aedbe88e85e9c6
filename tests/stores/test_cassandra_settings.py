"""What can be told without a server."""

import pytest

from pbtwist.config.cassandra import CassandraSettings, split_host
from pbtwist.config.settings import load_config
from pbtwist.core.errors import SetupError
from pbtwist.stores.cassandra.cluster import schema_cql
from testbed.certificates import Authority
from testbed.collector import free_port
from testbed.stores import cassandra_store
from tests.stores.support import check
from tests.support import ROOT


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "pbtwist.toml").write_text(f"[cassandra]\n{text}")
        return load_config(tmp_path / "pbtwist.toml").cassandra

    return load


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("db-1.example.net", ("db-1.example.net", 9042)),
        (" 10.0.0.1:9142 ", ("10.0.0.1", 9142)),
        ("fd00::1", ("fd00::1", 9042)),
        ("[::1]:9142", ("::1", 9142)),
    ],
)
def test_hosts(text, address):
    assert split_host(text) == address


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('hosts = ["db:99999"]', "should be HOST or HOST:PORT"),
        ('hosts = ["cql://db"]', "should be HOST or HOST:PORT"),
        ('hosts = [""]', "should be HOST or HOST:PORT"),
        ("keyspace = 'a\"; DROP'", "can't be a keyspace"),
        ('user = "me"', "go together"),
        ('consistency = "most"', "LOCAL_QUORUM"),
        ("replication = 0", "1 or more"),
        ("replication = {}", "1 or more"),
        ('server_name = "db"', "needs `tls`"),
        ('tls.key = "k.pem"', "needs `tls.cert`"),
        ('user = "me"\npassword_file = "nowhere"', "can't read .*nowhere"),
        ('tls.ca = "pbtwist.toml"', "holds no PEM certificate"),
        ('tls = {cert = "one.pem", key = "nowhere"}', "can't read .*nowhere"),
        ('tls = {cert = "one.pem", key = "other.key"}', "not a PEM certificate and its unencrypted key"),
    ],
)
def test_bad_settings_are_refused_at_start(load, tmp_path, text, words):
    authority = Authority(tmp_path)
    authority.issue("one"), authority.issue("other")
    with pytest.raises(SetupError, match=words):
        cassandra_store(None, load(text), None)


def test_the_manuals_settings_load(tmp_path):
    manual = (ROOT / "docs" / "cassandra.md").read_text()
    (tmp_path / "pbtwist.toml").write_text(manual.split("```toml")[1].split("```")[0])
    assert load_config(tmp_path / "pbtwist.toml").cassandra.replication == {"oslo": 3, "paris": 2}
    assert all(f"`{name}`" in manual for name in CassandraSettings.__struct_fields__)


def test_check_says_when_nothing_listens():
    host = f"127.0.0.1:{free_port()}"
    with pytest.raises(SetupError, match=f"^can't reach Cassandra at {host}: Connection refused$"):
        check(CassandraSettings(hosts=(host,)), None)


def test_the_printed_schema_follows_the_settings(load):
    assert "'replication_factor': 3}" in schema_cql(load(""), None)
    assert "'oslo': 3}" in schema_cql(load('local_dc = "oslo"'), None)
    text = schema_cql(
        load('replication = {oslo = 3, "l\'aquila" = 2}\nuser = "o\'neil"\npassword_file = "p"'), 30 * 86400
    )
    assert "'oslo': 3, 'l''aquila': 2}" in text
    assert "GRANT MODIFY ON KEYSPACE \"pbtwist\" TO 'o''neil';" in text
    assert "'compaction_window_size': '30'}" in text
