"""A node that insists on TLS, a client certificate and a login."""

import ssl
from contextlib import suppress

import pytest
from cassandra.auth import PlainTextAuthProvider
from cassandra.cluster import NoHostAvailable
from msgspec.structs import replace

from pbtwist.config.cassandra import CassandraSettings
from pbtwist.config.sections import ClientTls
from pbtwist.core.errors import SetupError
from pbtwist.stores.cassandra.cluster import schema_cql
from pbtwist.stores.contract import StoreAway
from testbed import jvm
from testbed.cassandra import Cassandra
from testbed.certificates import Authority
from testbed.collector import wait_for
from testbed.stores import cassandra_store
from tests.examples import EXAMPLE, counters, example
from tests.stores.support import NAME, Probed, check, make_rows
from tests.support import need, proto

PASSWORD = "s3cret päss"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Settings that work, for a user who may create nothing, and an administrator's session."""
    need(jvm.available(), "Java and Maven, to run Cassandra")
    folder = tmp_path_factory.mktemp("secure")
    authority = Authority(folder)
    cert, key = authority.issue("node", hosts=("localhost", "db.example"))
    (folder / "node-both.pem").write_text(key.read_text() + cert.read_text())
    tls = ClientTls(ca=authority.cert, **dict(zip(("cert", "key"), authority.issue("client"), strict=True)))
    encryption = {
        "enabled": True,
        "require_client_auth": True,
        "ssl_context_factory": {"class_name": "org.apache.cassandra.security.PEMBasedSslContextFactory"},
        "keystore": str(folder / "node-both.pem"),
        "truststore": str(authority.cert),
    }
    guards = {
        "authenticator": "PasswordAuthenticator",
        "authorizer": "CassandraAuthorizer",
        "permissions_validity": "0ms",
        "column_value_size_fail_threshold": "200KiB",  # Such a guardrail binds only a user who has logged in.
    }
    context = ssl.create_default_context(cafile=tls.ca)
    context.load_cert_chain(tls.cert, tls.key)
    options = {
        "ssl_context": context,
        "ssl_options": {"server_hostname": "localhost"},
        "auth_provider": PlainTextAuthProvider("cassandra", "cassandra"),  # the superuser of a new node
    }

    def superuser_exists():
        with suppress(NoHostAvailable), node.session(**options):
            return True

    with Cassandra(folder, client_encryption_options=encryption, **guards) as node:
        wait_for(superuser_exists, "the superuser", every=0.5)
        with node.session(**options) as admin:
            admin.execute(f"CREATE ROLE collector WITH LOGIN = true AND PASSWORD = '{PASSWORD}'")
            (folder / "password").write_bytes(f"\ufeff{PASSWORD}\r\n".encode())
            login = {"user": "collector", "password_file": folder / "password"}
            yield CassandraSettings(hosts=(f"localhost:{node.port}",), tls=tls, replication=1, **login), admin


def test_a_user_who_may_create_nothing_works_on_the_printed_schema(site, reactor):
    settings, admin = site
    store = Probed(reactor, cassandra_store(reactor, settings, None))
    with pytest.raises(StoreAway, match=r"no CREATE permission.*pbtwist check --print-cql"):
        store.open()
    *definitions, grant_select, grant_modify, _ = schema_cql(settings, None).split(";")
    for statement in definitions:
        admin.execute(statement)
    with pytest.raises(SetupError, match="no SELECT permission"):
        check(settings, None)
    admin.execute(grant_select)
    with pytest.raises(SetupError, match="no MODIFY permission"):
        check(settings, None)
    admin.execute(grant_modify)
    assert "has replication 1" in check(settings, None)
    names = [f"{n:0999}" for n in range(20_000)]  # enough to fill the socket
    try:
        store.open().write(make_rows({NAME: names}))
        assert store.read(NAME) == names
        store.drop(store.tables()[0].name)
    finally:
        store.close()


def test_a_wrong_password_is_named_and_not_shown_and_can_be_put_right(site, reactor, tmp_path):
    (password := tmp_path / "password").write_text("hunter2")
    settings = replace(site[0], user="cassandra", password_file=password, keyspace="own")
    store = Probed(reactor, cassandra_store(reactor, settings, None))
    with pytest.raises(StoreAway, match=f"refused the user 'cassandra' with the password in {password}") as refused:
        store.open()
    assert "hunter2" not in str(refused.value)
    with pytest.raises(StoreAway, match="refused the user"):
        store.tables()
    password.write_text("cassandra")
    assert store.open().tables() == []
    store.close()


def test_the_servers_name_is_verified(site):
    settings = replace(site[0], keyspace="never_made")
    by_address = replace(settings, hosts=(settings.hosts[0].replace("localhost", "127.0.0.1"),))
    assert check(settings, None)
    assert check(replace(by_address, server_name="db.example"), None)
    with pytest.raises(SetupError, match=r"TLS with .* not valid for '127\.0\.0\.1'"):
        check(by_address, None)
    with pytest.raises(SetupError, match=r"TLS with .* not valid for 'other\.example'"):
        check(replace(settings, server_name="other.example"), None)


def test_each_missing_credential_is_named(site):
    settings, tls = site[0], site[0].tls
    for changes, words in [
        ({"user": None, "password_file": None}, "wants a login: set `user` and `password_file`"),
        ({"tls": replace(tls, ca=None)}, "TLS with .* certificate verify failed"),
        ({"tls": ClientTls(ca=tls.ca)}, "(?i)tls"),
        ({"tls": None}, "`tls`"),
    ]:
        with pytest.raises(SetupError, match=words):
            check(replace(settings, **changes), None)


def test_a_message_that_a_guardrail_refuses_is_set_aside_whole(site, start):
    settings, admin = site
    for statement in schema_cql(replace(settings, keyspace="guarded"), None).split(";")[:-1]:
        admin.execute(statement)
    files = ", ".join(f"{name} = '{getattr(settings.tls, name)}'" for name in ("ca", "cert", "key"))
    login = f"cassandra = {{ user = 'collector', password_file = '{settings.password_file}', tls = {{ {files} }} }}"
    collector = start("--cassandra", settings.hosts[0], "--keyspace", "guarded", config=login)
    poison = proto(EXAMPLE).envelope("TestMessage", {"tm_name": "a", "tm_inner": [{"tm_inner_name": "x" * 230_000}]})
    collector.send_tcp(*map(example, range(50)), poison, example(50))
    collector.settle(52, timeout=120)
    assert counters(collector) == list(range(51))
    assert collector.query("TestMessage.TestMessage.tm_inner", "COUNT(T)") == [{"COUNT(T)": 102}]
    assert collector.metric("pbtwist_messages_rejected_total", reason="store") == 1
    assert "Guardrail column_value_size violated" in collector.log
