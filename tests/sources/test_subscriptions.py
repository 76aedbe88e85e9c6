"""A real collector that dials grpcio's servers."""

import json
import random
import socket
from contextlib import ExitStack
from types import SimpleNamespace

import grpc
import pytest
from h2.events import SettingsAcknowledged

from pbtwist.config.subscribe import Subscribe
from pbtwist.sources import dialin
from testbed import grpc_sender as raw
from testbed.certificates import Authority
from testbed.collector import Collector, free_port, http, wait_for
from testbed.devices import GnmiTarget, gnmi_leaf, wait_for_numbers

PASSWORD = "tr0ub4dor&3"
LOGIN = 'user = "reader"\npassword_file = "gnmi.pass"'
SYNC = b"\x18\x01"
LAST_ERROR = "pbtwist_target_last_error_timestamp_seconds"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("subscriptions")
    (folder / "gnmi.pass").write_bytes(f"\ufeff{PASSWORD} \r\n \r\n".encode())
    with Collector(folder) as collector:
        yield SimpleNamespace(collector=collector, authority=Authority(folder), folder=folder)
        assert "Traceback" not in collector.log
        assert PASSWORD not in collector.log


def subscribe(*targets, more="tls = false"):
    addresses = [getattr(each, "address", each) for each in targets]
    return f'[[subscribe]]\ntargets = {json.dumps(addresses)}\npaths = ["/ports/port[name=a/1]", "eos:/b"]\n{more}\n'


def reach(collector, state, target):
    wait_for(
        lambda: collector.metric("pbtwist_target_state", target=target.address, state=state), lambda: collector.log
    )


def test_a_login_and_certificates_both_ways(site):
    site.authority.issue("collector")
    tls = 'tls = { ca = "authority.pem", cert = "collector.pem", key = "collector.key" }\nserver_name = "r1.example"'
    with GnmiTarget(site.authority.issue("r1", ("r1.example",)), site.authority.cert, ("reader", PASSWORD)) as target:
        site.collector.reload(subscribe(target, more=f'{LOGIN}\n{tls}\ninterval = "1500ms"\nencoding = "json_ietf"'))
        wait_for(lambda: target.calls, "the call")
        before = site.collector.metric("pbtwist_messages_received_total")
        target.send(SYNC)  # A path that matches nothing brings only this.
        wait_for(lambda: site.collector.metric("pbtwist_messages_received_total") > before, "the sync_response")
        reach(site.collector, "subscribed", target)
        target.send(gnmi_leaf("secure", 0, "large" * 1_000_000), *(gnmi_leaf("secure", n) for n in range(1, 500)))
        wait_for_numbers(site.collector, "gnmi.secure", range(500))
        reach(site.collector, "streaming", target)
    assert {row["target"] for row in site.collector.query("gnmi.secure", "target")} == {target.address}
    # These are the bytes of the request, written out from the numbers in gNMI's specification.
    each = b"\x10\x02\x18\x80\xde\xa0\xcb\x05"
    ports = b"\x1a\x07\x0a\x05ports\x1a\x13\x0a\x04port\x12\x0b\x0a\x04name\x12\x03a/1"
    wanted = b"\x12\x28\x0a\x1e" + ports + each + b"\x12\x14\x0a\x0a\x12\x03eos\x1a\x03\x0a\x01b" + each + b"\x40\x04"
    assert [request.SerializeToString() for request in target.requests] == [b"\x0a\x42" + wanted]


def test_a_target_that_fails_or_restarts_is_dialled_again(site):
    collector, target = site.collector, GnmiTarget(compression=grpc.Compression.Gzip)
    target.first = [gnmi_leaf("again", 0, "compressible" * 100)]
    with target:
        collector.reload(subscribe(target))
        reach(collector, "streaming", target)
        target.first = [gnmi_leaf("again", 2)]
        target.send(gnmi_leaf("again", 1, "compressible" * 300_000), grpc.StatusCode.INTERNAL)
        wait_for_numbers(collector, "gnmi.again", range(3))
        assert collector.metric(LAST_ERROR, target=target.address, reason="internal") > 0
    wait_for(lambda: collector.metric(LAST_ERROR, target=target.address, reason="unreachable"), "a refused connection")
    target.first = [gnmi_leaf("again", 3)]
    with target:
        wait_for_numbers(collector, "gnmi.again", range(4))
        reach(collector, "streaming", target)
    assert collector.metric("pbtwist_target_failures_total", target=target.address) >= 3


def test_sighup_adds_and_removes_targets_and_leaves_the_rest_connected(site):
    collector = site.collector
    with GnmiTarget() as kept, GnmiTarget() as removed, GnmiTarget() as added:
        collector.reload(subscribe(kept, removed))
        wait_for(lambda: kept.calls and removed.calls, "both calls")
        collector.reload(subscribe(kept, "no port"))
        assert "Reload failed" in collector.log.splitlines()[-1]
        collector.reload(subscribe(added, more='tls = false\nmode = "on_change"') + subscribe(kept))
        wait_for(lambda: added.calls and not removed.calls, "the change")
        assert [len(each.requests) for each in (kept, removed, added)] == [1, 1, 1]
        assert [each.requests[0].subscribe.subscription[0].mode for each in (kept, added)] == [0, 1]
        assert collector.metric("pbtwist_target_state", target=kept.address, subscription="2") == 1
        assert collector.metric("pbtwist_target_state") == 2


def test_targets_by_name_and_on_ipv6(site):
    with GnmiTarget() as named, GnmiTarget(host="[::1]") as six:
        named.first, six.first = [gnmi_leaf("named", 0)], [gnmi_leaf("named", 1)]
        site.collector.reload(subscribe(f"localhost:{named.port}", six))
        wait_for_numbers(site.collector, "gnmi.named", range(2))
    rows = site.collector.query("gnmi.named", "Source", "target")
    assert {row["Source"]: row["target"] for row in rows} == {
        "127.0.0.1": f"localhost:{named.port}",
        "::1": six.address,
    }


def test_top_the_metrics_and_check_say_what_is_wrong_with_each_target(site):
    collector, trust = site.collector, 'tls = { ca = "authority.pem" }'
    identity = site.authority.issue("router")
    with ExitStack() as stack:
        cases = [
            (GnmiTarget(identity), trust, None, "it streams"),
            (GnmiTarget(identity), "", "tls", "not trusted"),
            (GnmiTarget(site.authority.issue("other", ("other.example",))), trust, "tls", "not for 127.0.0.1"),
            (GnmiTarget(identity, site.authority.cert), trust, "closed", "client certificate"),
            (GnmiTarget(), "", "tls", "`tls = false`"),
            (GnmiTarget(identity), "tls = false", "closed", "may need TLS"),
            (GnmiTarget(identity, login=("reader", "new")), f"{trust}\n{LOGIN}", "unauthenticated", "`password_file`"),
        ]
        for target, *_ in cases:
            stack.enter_context(target).first = [gnmi_leaf("checked", 1)]
        cases += [(GnmiTarget(), "tls = false", "unreachable", "Connection refused")]
        collector.reload("".join(subscribe(target, more=more) for target, more, _, _ in cases))
        for target, _, reason, _ in cases:
            reach(collector, "failed" if reason else "streaming", target)
            assert bool(collector.metric(LAST_ERROR, target=target.address)) == bool(reason)
        top, check = (
            collector.cli("top", "-n", 1, "--interval", 0.1, "--lines", 9),
            collector.cli("check", *collector.flags),
        )
        assert "7 of 8 gNMI targets failed" in top.stdout
        assert (check.returncode, collector.health("ready")) == (1, 200)
        for target, _, reason, text in cases:
            (shown,), (checked,) = (
                [x for x in each.stdout.splitlines() if target.address in x] for each in (top, check)
            )
            assert (text if reason else "streaming") in shown
            assert checked.startswith("FIX" if reason else "ok")
            assert text in checked
        assert PASSWORD not in top.stdout + check.stdout + str(
            http(f"http://127.0.0.1:{collector.metrics_port}/metrics")
        )

        refusing = cases[6][0]
        assert collector.metric("pbtwist_target_failures_total", target=refusing.address) == 1
        refusing.login = ("reader", PASSWORD)
        collector.reload()
        reach(collector, "streaming", refusing)


def test_a_denied_login_is_not_tried_again_at_once(site):
    with GnmiTarget() as denying, GnmiTarget() as failing:
        site.collector.reload(subscribe(denying, failing))
        wait_for(lambda: denying.calls and failing.calls, "both calls")
        denying.send(grpc.StatusCode.PERMISSION_DENIED)
        reach(site.collector, "failed", denying)
        failing.send(grpc.StatusCode.INTERNAL)
        wait_for(lambda: len(failing.requests) == 2, "another attempt")
        assert len(denying.requests) == 1


def test_a_target_that_accepts_and_says_nothing(monkeypatch):
    monkeypatch.setattr(dialin, "PATIENCE", 0.2)
    request = dialin.SubscriptionRequest(Subscribe(targets=(), paths=("/a",), tls=False))
    with socket.create_server(("127.0.0.1", port := free_port())), GnmiTarget() as quiet:
        assert dialin.Dial(f"127.0.0.1:{port}", request).try_out(0.1).reason == "timeout"
        monkeypatch.undo()
        quiet.first = [SYNC]
        assert dialin.Dial(quiet.address, request).try_out(0.1) is False


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"targets": ("[::1..2]:6030",)}, "HOST:PORT"),
        ({"paths": ("/a", " ")}, "is empty"),
        ({"paths": ("/a[b=1][c=2]", "a[c=2][b=1]/")}, "named twice"),
    ],
)
def test_slips_in_a_subscription(settings, cause):
    with pytest.raises(ValueError, match=cause):
        Subscribe(**{"targets": ("[fe80::1%lo]:6030",), "paths": ("/a",)} | settings)


def test_a_password_that_is_a_common_word_is_hidden_only_in_the_devices_words(tmp_path):
    (file := tmp_path / "gnmi.pass").write_text("connect")
    dial = dialin.Dial(
        "r1:1", dialin.SubscriptionRequest(Subscribe(targets=(), paths=("/a",), user="u", password_file=file))
    )
    assert dial.explain(None, OSError("no route")).detail == "can't connect: no route"
    client = dial.make_client()
    client.receive(raw.frame(raw.SETTINGS) + raw.frame(raw.GOAWAY, bytes(8) + b"refused u/connect"), 0)
    assert dial.explain(client, None).detail == "the connection closed: refused u/(the password)"


def test_grpcio_answers_any_number_of_probes():
    """At the third ping in a row, it would close the connection."""
    request = dialin.SubscriptionRequest(Subscribe(targets=(), paths=("/a",), tls=False))
    with GnmiTarget() as target, socket.create_connection(("127.0.0.1", target.port), 30) as sock:
        client, answers = dialin.Dial(target.address, request).make_client(), 0
        for count in range(2, 12):  # The connection's first SETTINGS get an answer too.
            client.probe()
            while answers < count:
                sock.sendall(client.http.outgoing())
                data = sock.recv(1 << 16)
                assert data
                answers += sum(isinstance(event, SettingsAcknowledged) for event in client.http.receive(data, 0))
        assert not client.http.farewell


def test_a_full_journal_holds_a_target_back_and_loses_nothing(site):
    collector, rng = site.collector, random.Random(1)
    pings = [("grpc.keepalive_time_ms", 100), ("grpc.keepalive_timeout_ms", 1500), ("grpc.http2.ping_timeout_ms", 1500)]
    with GnmiTarget(options=[*pings, ("grpc.http2.max_pings_without_data", 0)]) as target:
        target.first = [gnmi_leaf("held", number, rng.randbytes(5000).hex()) for number in range(1000)]
        collector.hold()
        collector.reload('journal.max_size = "1MB"\n' + subscribe(target))
        reach(collector, "paused", target)
        assert collector.cli("top", "-n", 1, "--interval", 1).stdout.count("paused") == 1
        assert collector.metric("pbtwist_journal_pending_messages", sink="store") < 1000
        collector.release()
        wait_for_numbers(collector, "gnmi.held", range(1000))
        assert len(target.requests) == 1
