"""Tokens, TLS, and other sites."""

import json
import os
import socket
from contextlib import closing
from http.client import HTTPConnection

import pytest

from pbtwist import client
from pbtwist.web.access import Forbidden, require_owner
from pbtwist.web.peers import peer_user
from testbed.certificates import Authority
from testbed.collector import Collector, free_port, http, wait_for
from tests.examples import example
from tests.support import need
from tests.web.support import body, get

TOKEN = "0123-secret-abcd"
NOBODY = 65534


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rebound.example:8081"},
        {"Host": "127.0.0.1.rebound.example"},
        {"Host": "rebound.example", "Origin": "http://rebound.example"},
        {"Origin": "http://other.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Sec-Fetch-Site": "same-site"},
    ],
)
def test_another_site_can_read_and_change_nothing(filled, headers):
    assert http(f"{filled.api}/analytics/tables", headers=headers)[0] == 403
    assert http(f"{filled.api}/analytics/table/StatTable.Switch.Switch", headers=headers, method="DELETE")[0] == 403
    assert len(get(filled, "/analytics/tables")) == 4


@pytest.mark.parametrize("host", ["localhost:9000", "[::1]:8081", "127.0.0.1"])
def test_a_tunnel_to_loopback_works(filled, host):
    assert get(filled, "/analytics/tables", headers={"Host": host, "Origin": f"http://{host}"})


def test_a_token_guards_all_data_and_reloads(start, tmp_path):
    (tmp_path / "token").write_bytes(f"\ufeff{TOKEN} \r\n\r\n".encode())
    collector = start(config='[api]\ntoken_file = "token"')

    def status(path="tables", **headers):
        return http(f"{collector.api}/analytics/{path}", headers=headers)[0]

    assert {status(path) for path in ("", "tables", "senders", "rejects", "query/1", "series", "../analytics")} == {401}
    assert status(Authorization=f"Bearer {TOKEN}x") == status(Authorization="Bearer é") == 401
    assert status(Authorization=f"bearer {TOKEN}", Host="collector.example") == status(**{"X-Auth-Token": TOKEN}) == 200
    assert "give --token-file" in collector.cli("tables").stderr
    assert collector.cli("tables", "--token-file", "token").returncode == 0

    (tmp_path / "token").write_text("two words")
    collector.reload()
    assert status(Authorization=f"Bearer {TOKEN}") == 200
    (tmp_path / "token").write_text("another")
    collector.reload()
    assert (status(Authorization=f"Bearer {TOKEN}"), status(Authorization="Bearer another")) == (401, 200)
    assert TOKEN not in collector.log


def test_the_token_for_reading_changes_nothing_and_lookups_reload(start, tmp_path):
    for name, text in (("full", TOKEN), ("read", "reader"), ("sites.csv", "site\nams\n")):
        (tmp_path / name).write_text(text)
    collector = start(config='[api]\ntoken_file = "full"\nread_token_file = "read"\n[lookups]\nsites = "sites.csv"')
    collector.send_tcp(example())
    collector.settle(1)
    table, query = "table/StatTable.TestMessage.TestMessage", body("tm_inner", "T")

    def status(path, token="reader", **options):
        return http(f"{collector.api}/analytics/{path}", headers={"Authorization": f"Bearer {token}"}, **options)[0]

    def sites():
        return client.sql("FROM sites", collector.api, token_file=tmp_path / "read")["site"].to_pylist()

    assert {status("tables"), status("query", body=query), status("export", body=query)} == {200}
    changes = [(table, "DELETE"), ("compact", "POST"), (f"{table}/compact", "POST"), ("query/../compact", "POST")]
    assert {status(path, method=method) for path, method in changes} == {403}
    assert (status("tables", token=""), status(table, TOKEN, method="DELETE")) == (401, 200)

    assert sites() == ["ams"]
    (tmp_path / "sites.csv").write_text("site\nfra\n")
    collector.reload()
    (tmp_path / "sites.csv").write_text('site\n"lhr\n')
    collector.reload()
    assert sites() == ["fra"]
    assert "can't read the lookup `sites`" in collector.log

    (tmp_path / "read").write_text(TOKEN)
    collector.reload()
    assert "holds the same token" in collector.log
    assert TOKEN not in collector.log


def test_the_token_for_reading_is_not_told_where_the_store_is(start, tmp_path):
    for name in ("full", "read"):
        (tmp_path / name).write_text(name)
    address = f"127.0.0.1:{free_port()}"
    tokens = '[api]\ntoken_file = "full"\nread_token_file = "read"'
    collector = start("--cassandra", address, config=tokens)

    def answer(token, path="tables"):
        return http(f"{collector.api}/analytics/{path}", headers={"X-Auth-Token": token})

    wait_for(lambda: address.encode() in answer("full")[1], lambda: str(answer("full")))
    assert answer("read") == (503, b"the store is away: the token for reading doesn't show why\n")
    assert address.encode() not in answer("read", "status")[1]


def test_it_will_not_listen_beyond_loopback_without_a_token(tmp_path):
    with pytest.raises(RuntimeError, match="would be open to other machines; set `token_file`"):
        Collector(tmp_path, "--api", f"tcp:{free_port()}").start()


def test_tls_verifies_both_ends_and_reloads(start, tmp_path):
    authority = Authority(tmp_path)
    cert, key = authority.issue("server", hosts=("localhost",))
    own = authority.issue("client")
    collector = start(config=f'[api]\ntls = {{ cert = "{cert}", key = "{key}", client_ca = "{authority.cert}" }}')
    collector.send_tcp(example())
    collector.settle(1)
    collector.wait_for_log(f"https://127.0.0.1:{collector.api_port}/")
    trust, identity = ("--ca", authority.cert), ("--cert", own[0], "--key", own[1])

    def ask(host, *options):
        result = collector.cli("query", "tm_inner", "--all", "--api", f"https://{host}:{collector.api_port}", *options)
        return result.stderr or result.stdout

    assert "TestMessageInner2" in ask("localhost", *trust, *identity)
    assert "give its authority with --ca" in ask("localhost", *identity)
    assert "gave no answer" in ask("localhost", *trust)
    assert "is not for 127.0.0.1" in ask("127.0.0.1", *trust, *identity)
    assert "write https://" in collector.cli("tables").stderr

    authority.issue("server", hosts=("127.0.0.1",))
    collector.reload()
    assert "TestMessageInner2" in ask("127.0.0.1", *trust, *identity)
    assert "is not for localhost" in ask("localhost", *trust, *identity)
    api = f"https://127.0.0.1:{collector.api_port}"
    assert "Dropped" in collector.cli("drop", "tm_inner", "--yes", "--api", api, *trust, *identity).stdout


def socket_of_another_user(family=socket.AF_INET):
    need(os.geteuid() == 0, "root, to change user")
    os.seteuid(NOBODY)
    try:
        return socket.socket(family)
    finally:
        os.seteuid(0)


def test_without_a_token_another_user_may_ask_and_may_not_drop(filled):
    def answer(method, path):
        with closing(HTTPConnection("127.0.0.1", filled.api_port)) as connection:
            connection.sock = socket_of_another_user()
            connection.sock.connect(("127.0.0.1", filled.api_port))
            connection.request(method, f"/analytics/{path}")
            return (response := connection.getresponse()).status, response.read().decode()

    status, text = answer("DELETE", "table/StatTable.Switch.Switch")
    assert status == 403 and "only the collector's own user and root" in text
    status, text = answer("GET", "tables")
    assert (status, len(json.loads(text))) == (200, 4)


@pytest.mark.parametrize(
    ("listens", "dials"), [("127.0.0.1", "127.0.0.1"), ("127.0.0.1", "::ffff:127.0.0.1"), ("::1", "::1")]
)
def test_a_peers_user_is_known_until_it_closes_its_socket(listens, dials):
    families = [socket.AF_INET6 if ":" in host else socket.AF_INET for host in (listens, dials)]
    with socket.create_server((listens, 0), family=families[0]) as server, socket_of_another_user(families[1]) as peer:
        peer.connect((dials, server.getsockname()[1]))
        with server.accept()[0] as accepted:
            assert peer_user(accepted) == NOBODY
            peer.close()
            assert peer_user(accepted) is None


def test_the_user_of_a_unix_socket_is_known():
    one, other = socket.socketpair()
    with one, other:
        assert peer_user(one) == os.geteuid()


def test_where_no_user_can_be_told_the_refusal_says_so(monkeypatch):
    monkeypatch.delattr(socket, "SO_PEERCRED")
    one, other = socket.socketpair()
    with one, other, pytest.raises(Forbidden, match="doesn't tell which user is asking"):
        require_owner(one)
