"""Looking inside a running collector, and changing it."""

import json
import os
import pty
import re
import select
import shutil
import socket
import stat
import subprocess
import threading
from contextlib import contextmanager

import pytest

from pbtwist.client import Sender, SendError
from testbed.certificates import Authority
from testbed.collector import BIN, Collector, free_port, len32, wait_for
from tests.examples import EXAMPLE, counters, example
from tests.support import need, proto


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    with Collector(tmp_path_factory.mktemp("operating") / ("a-long-path-" * 10)) as collector:
        collector.send_udp(example())
        collector.settle(1)
        yield collector


@contextmanager
def running(collector, *arguments, **streams):
    streams = streams or {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([BIN / "pbtwist", *arguments], cwd=collector.folder, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(descriptor, text):
    seen = b""
    while text not in seen:
        assert select.select([descriptor], [], [], 30)[0], seen
        seen += (more := os.read(descriptor, 4096))
        assert more, seen
    return seen


def test_the_socket_is_private(collector, tmp_path):
    assert stat.S_IMODE((collector.data_dir / "control.sock").stat().st_mode) == 0o600
    assert "no collector is running" in collector.cli("top", "--data-dir", tmp_path).stderr


def test_a_piped_script(collector):
    script = """
for address in senders.by_address:

    print("sender", address)
[str(table.name) for table in await deferToThread(store.tables)][0]
journal.rejects({"id": 10**9})
len(schemas.memory.last("127.0.0.1", "TestMessage")) > 0
"""
    result = collector.cli("shell", input=script)
    assert result.stdout == "sender 127.0.0.1\n'StatTable.TestMessage.TestMessage'\n[]\nTrue\n"
    assert result.returncode == 0


@pytest.mark.parametrize(("script", "error"), [("1/0\nprint(2)", "ZeroDivision"), ("input()", "EOF"), ("(", "Syntax")])
def test_a_script_stops_at_its_first_error_and_the_collector_goes_on(collector, script, error):
    result = collector.cli("shell", input=script)
    assert (result.returncode, result.stdout) == (1, "")
    assert f"{error}Error" in result.stderr
    assert "manhole.py" not in result.stderr
    assert collector.cli("shell", input="print(1); exit()").stdout == "1\n"
    assert collector.health("ready") == 200


def test_the_prompt_has_a_banner_completion_and_history(collector):
    ours, theirs = pty.openpty()
    with running(collector, "shell", stdin=theirs, stdout=theirs, stderr=theirs) as shell:
        banner = read_until(ours, b">>> ").decode()
        assert all(name in banner for name in ("services", "journal", "schemas", "store", "senders"))
        for keys in (b"journal.max_s\t\n", b"\x1b[A\n"):
            os.write(ours, keys)
            read_until(ours, b"10000000000\r\n>>> ")
        os.write(ours, b"\x04")
        assert shell.wait(30) == 0


def test_a_damaged_host_key_is_named_at_the_start(tmp_path):
    collector = Collector(tmp_path, config=f'[manhole]\nssh = {free_port()}\nauthorized_keys = "keys"')
    collector.data_dir.mkdir()
    for path in (tmp_path / "keys", collector.data_dir / "ssh_host_key"):
        path.touch()
    with pytest.raises(RuntimeError, match="ssh_host_key; remove it to get a new one"):
        collector.start()
    assert "Traceback" not in collector.log


def test_ssh_takes_authorised_keys_only(tmp_path, start):
    need(shutil.which("ssh"), "OpenSSH's client")
    for name in ("known", "stranger"):
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / name], check=True)
    (tmp_path / "keys").write_text("# operators\r\n\r\n" + (tmp_path / "known.pub").read_text())
    port = free_port()
    collector = start(config=f'[manhole]\nssh = {port}\nauthorized_keys = "keys"')

    def ssh(key):
        options = ("IdentitiesOnly=yes", "BatchMode=yes", "StrictHostKeyChecking=accept-new", "IdentityAgent=none")
        command = ["ssh", "-tt", "-F/dev/null", f"-i{key}", f"-p{port}", "-oUserKnownHostsFile=hosts"]
        command += [*(f"-o{option}" for option in options), "operator@127.0.0.1"]
        return subprocess.run(
            command, cwd=tmp_path, input=b"journal.max_size\rexit()\r", capture_output=True, timeout=60
        )

    assert b"10000000000" in ssh("known").stdout
    assert b"Permission denied (publickey)" in ssh("stranger").stderr
    shown = subprocess.run(["ssh-keygen", "-lf", "hosts"], cwd=tmp_path, capture_output=True, text=True).stdout
    assert shown.split()[1] in collector.log
    assert "Traceback" not in collector.log

    collector.stop()
    collector.start()
    shutil.copy(tmp_path / "stranger.pub", tmp_path / "keys")
    collector.reload()
    assert b"10000000000" in ssh("stranger").stdout  # and the host key is still the one on record
    assert b"Permission denied" in ssh("known").stderr


def test_tail_by_table_and_sender(collector):
    odd = proto(EXAMPLE).envelope("TestMessage", {"tm_name": "a\x1b[2J b"})
    with (
        running(collector, "tail", "tm_inner", "--sender", "127.0.0.5", "--json", "-n", "2") as inner,
        running(collector, "tail", "*.TestMessage", "-n", "1") as top,
    ):
        assert all("Waiting" in each.stderr.readline() for each in (inner, top))
        collector.send_udp(odd, example())
        line = top.communicate(timeout=30)[0]
        collector.send_udp(example(time=77), source="127.0.0.5")
        rows = [json.loads(line) for line in inner.communicate(timeout=30)[0].splitlines()]
    assert line.endswith(' 127.0.0.1 TestMessage.TestMessage tm_name="a\\u001b[2J b"\n')
    assert [(each["row"]["T"], each["row"]["tm_inner.tm_inner_counter"]) for each in rows] == [(77, 1), (77, 2)]


def test_a_viewer_that_never_reads_holds_nothing_up(start):
    collector = start()
    with running(collector, "tail") as tail:
        assert "Waiting" in tail.stderr.readline()
        for round in range(1, 5):
            collector.send_tcp(*[example()] * 10_000)
            collector.settle(round * 10_000)
        sizes = collector.cli("shell", input="max(len(w.dataBuffer) + w._tempDataLen for w in reactor.getWriters())")
        assert 0 < int(sizes.stdout) < 2_000_000


def test_top(collector):
    with running(collector, "top", "--json", "--interval", "0.7") as top:
        for _ in range(20):
            collector.send_udp(example(), b"garbage", source="127.0.0.6")
            report = json.loads(top.stdout.readline())
            if report["types"] and report["senders"][0]["messages_per_second"] and report["losses"]:
                break
    (kind,) = report["types"]
    assert (kind["type"], report["senders"][0]["sender"]) == ("TestMessage", "127.0.0.6")
    assert kind["rows_per_second"] == pytest.approx(3 * kind["messages_per_second"])
    assert (list(report["losses"]), list(report["backlog"])) == (["rejected malformed"], ["store"])
    assert re.search(r"127\.0\.0\.6 +\d", collector.cli("top", "-n", "1", "--interval", "0.1").stdout)


def test_rejects_are_retried_once_after_a_schema_is_added(tmp_path, start):
    collector = start()
    collector.send_tcp(*(example(i, schema=False) for i in range(2500)), b"garbage")
    with collector.connect() as sock:
        sock.sendall(b"\0\0\0\x09cut")
    collector.settle(2501)
    assert len(collector.cli("rejects", "--reason", "unknown_type", "-n", 9999, "--json").stdout.splitlines()) == 2500

    (tmp_path / "example.proto").write_text(EXAMPLE)
    collector.reload('schemas = ["example.proto"]')
    assert collector.cli("rejects", "--retry").stdout.startswith("Fed 2501 messages in again; 1 were never whole")
    collector.settle(5002)
    assert "Fed 0 " in collector.cli("rejects", "--retry", "--reason", "unknown_type").stdout
    assert counters(collector) == list(range(2500))
    assert re.findall(r"truncated|malformed|unknown_type", collector.cli("rejects").stdout) == [
        "truncated",
        "malformed",
    ]


def test_a_reload_drops_nothing_and_applies_keys_and_allow_lists(start):
    port = free_port()
    listen = f"[[listen]]\nudp = {port}\ntcp = {port}\n"
    collector = start(config=listen)
    stop, sent = threading.Event(), []

    def flow(sock):
        while not stop.wait(0.002) and len(sent) < 20_000:
            sock.sendall(len32([example()]))
            collector.send_udp(example())
            sent.append(2)

    with collector.connect(port) as sock:
        (sender := threading.Thread(target=flow, args=[sock])).start()
        wait_for(lambda: len(sent) > 10, "traffic")
        collector.reload("nonsense = 1")
        assert "Reload failed, and the old settings stay" in collector.log
        assert collector.metric("pbtwist_config_ok") == 0
        collector.reload(
            f'api.max_queries = 5\n{listen}allow = ["127.0.1.0/24"]\n[types.TestMessage]\nkeys = ["tm_counter"]'
        )
        stop.set()
        sender.join()
        sock.sendall(len32([example(9)]))
    assert "these settings need a restart: api.max_queries\n" in collector.log
    collector.send_udp(example(), port=port)
    collector.settle(sum(sent) + 1)
    assert len(counters(collector)) == sum(sent) + 1
    assert collector.metric("pbtwist_udp_dropped_total", reason="not_allowed") == 1
    assert {"tm_counter": 9} in collector.query("TestMessage.TestMessage.tm_inner", "tm_counter")


@pytest.mark.parametrize(
    ("flags", "at_start", "outputs"),
    [
        (["--port", "off"], "ves.rows = false", ""),
        ([], "", 'publish = "frames"\n[kafka]\nbrokers = "127.0.0.1:{port}"'),
    ],
    ids=["no store", "no brokers"],
)
def test_a_reload_starts_no_subscription_whose_messages_nothing_would_deliver(start, flags, at_start, outputs):
    """They would fill the journal, and then every other sender would be paused."""
    collector, port = start(*flags, config=at_start), free_port()
    subscription = f'[[subscribe]]\ntargets = "127.0.0.1:{port}"\npaths = "/system"\ntls = false'
    collector.reload(f"{at_start}\n{subscription}\n{outputs.format(port=port)}")
    assert collector.metric("pbtwist_target_state") == 0
    assert re.search("these settings need a restart: .*subscribe", collector.log)


def test_the_allow_at_the_top_guards_every_port_for_data_and_reloads(start):
    collector = start("--ves-port", ves_port := free_port(), "--grpc-port", grpc_port := free_port())
    collector.reload('allow = "127.0.1.0/24"')
    collector.send_udp(example(1))
    for port in (collector.port, grpc_port, ves_port):
        with collector.connect(port) as sock:
            sock.settimeout(10)
            assert sock.recv(1) == b""
    collector.send_udp(example(2), source="127.0.1.9")
    collector.settle(1)
    collector.reload("")
    collector.send_tcp(example(3))
    collector.settle(2)
    assert sorted(counters(collector)) == [2, 3]
    assert collector.query("TestMessage.TestMessage", "COUNT_DISTINCT(UUID) AS n") == [{"n": 2}]


def tls_listener(port, files, more=""):
    return f'[[listen]]\ntcp = {port}\ntls = {{ cert = "{files[0]}", key = "{files[1]}"{more} }}\n'


def test_tls_verifies_both_ends_and_takes_new_certificates_on_reload(tmp_path, start):
    authority, stranger, port = Authority(tmp_path), Authority(tmp_path, "stranger"), free_port()
    mutual = f', client_ca = "{authority.cert}"'
    collector = start(config=tls_listener(port, authority.issue("server"), mutual))
    cert, key = authority.issue("client")
    address, message = f"tls://localhost:{port}", proto(EXAMPLE)["TestMessage"]

    def send(counter, **tls):
        with Sender(address, **tls) as sender:
            sender.send(message(tm_name="n", tm_counter=counter))

    send(1, ca=authority.cert, cert=cert, key=key)
    (tmp_path / "message").write_bytes(example(2))
    assert (
        collector.cli(
            "send", "--to", address, "--ca", authority.cert, "--cert", cert, "--key", key, "message"
        ).returncode
        == 0
    )
    impostor = dict(zip(("cert", "key"), stranger.issue("impostor"), strict=True))
    for tls in (
        {"ca": stranger.cert, "cert": cert, "key": key},
        {"ca": authority.cert},
        {"ca": authority.cert, **impostor},
    ):
        with pytest.raises(SendError):
            send(0, **tls)
    collector.send_tcp(example(0), port=port)

    with Sender(address, ca=authority.cert, cert=cert, key=key) as old:
        collector.reload(tls_listener(port, authority.issue("other", ("elsewhere.example",))))
        old.send(message(tm_name="n", tm_counter=3))
    with pytest.raises(SendError, match="certificate is not for localhost"):
        send(0, ca=authority.cert)
    collector.settle(3)
    assert counters(collector) == [1, 2, 3]
    assert collector.metric("pbtwist_connections_refused_total", reason="tls") >= 3


def check(folder, config, *flags):
    result = Collector(folder, config=config).cli("check", "--config", "pbtwist.toml", *flags)
    return result.returncode, [
        line for line in (result.stdout + result.stderr).splitlines() if not line.startswith("ok")
    ]


def test_check_says_what_to_fix(tmp_path):
    authority = Authority(tmp_path)
    good, expired = authority.issue("good"), authority.issue("old", days=-1)
    assert check(tmp_path, tls_listener(1, good)) == (0, [])
    assert not (tmp_path / "pbtwist-data").exists()
    (tmp_path / "bad.proto").write_text('syntax = "proto3";\nmessage A { Nope n = 1; }')
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        nowhere = f"127.0.0.1:{closed.getsockname()[1]}"
        status, lines = check(
            tmp_path,
            tls_listener(3333, expired) + tls_listener(2, (good[0], expired[1])),
            *("--schemas", "bad.proto", "--api", "tcp:8081", "--cassandra", nowhere, "--kafka", nowhere),
        )
    causes = [nowhere, "bad.proto:2:", "token_file", nowhere, "3333 is used twice", "get a new one", "with its key"]
    assert (status, len(lines)) == (1, len(causes))
    assert all(cause in line for cause, line in zip(causes, lines, strict=True)), lines


def test_check_reaches_real_servers(tmp_path, cassandra, kafka):
    config = f'[ves]\ndefault_routes = false\ndomains.d.topic = "{kafka.create_topic()}"'
    assert check(tmp_path, config, *cassandra.flags(), "--kafka", kafka.address) == (0, [])
    printed = Collector(tmp_path).cli("check", "--print-cql", "--keyspace", "mine").stdout
    assert re.search(r"CREATE KEYSPACE.*mine", printed)
