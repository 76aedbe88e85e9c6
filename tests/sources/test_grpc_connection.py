"""What a gRPC connection does in states that real sockets reach only by chance, or after many megabytes."""

import gzip
import struct
from types import SimpleNamespace

import pytest
from twisted.internet.defer import Deferred
from twisted.internet.task import Clock
from twisted.internet.testing import StringTransport

from pbtwist.config.subscribe import Subscribe
from pbtwist.sources import connections, dialin, dialout, subscriptions
from pbtwist.sources.grpc import GrpcConnection
from pbtwist.wire.dialout import JUNOS_PATH
from pbtwist.wire.grpc import GrpcServer
from testbed import grpc_sender as raw
from testbed.devices import gnmi_leaf


class Transport(StringTransport):
    def setTcpNoDelay(self, enabled):
        pass


class Inlet:
    def __init__(self):
        self.frames, self.reasons, self.feeds, self.syncs = [], [], set(), []
        self.attach, self.detach = self.feeds.add, self.feeds.remove

    def add(self, feed, frames, *_):
        self.frames += frames

    def flush(self):
        self.syncs.append(Deferred())
        return self.syncs[-1]

    def refuse(self, faults, _):
        self.reasons += [fault.reason for fault in faults]


@pytest.fixture
def source():
    partial = connections.PartialFrames()
    source = SimpleNamespace(reactor=Clock(), connections=set(), partial=partial, lost=lambda *_: None)
    source.context = SimpleNamespace(stop_began=None)
    partial.sources.append(source)
    return source


def connect(source):
    connection = GrpcConnection(source, Inlet(), "192.0.2.1", GrpcServer())
    connection.makeConnection(Transport())
    connection.dataReceived(raw.GREETING + raw.request(JUNOS_PATH))
    return connection


def gzipped(message):
    data = gzip.compress(message)
    return raw.frame(raw.DATA, struct.pack(">BI", 1, len(data)) + data, stream_id=1)


def pause(connection, paused):
    connection.paused = paused
    connection.pause_changed()
    connection.source.reactor.advance(0)


@pytest.mark.parametrize("is_cut_off", [False, True])
def test_compressed_messages_outlive_a_connection_that_closes_in_a_pause(source, is_cut_off):
    connection, messages = connect(source), [bytes([number]) * (2 << 20) for number in range(3)]
    connection.dataReceived(b"".join(map(gzipped, messages)))
    assert connection.inlet.frames == messages[:1]  # Other senders get their turn before the next.
    pause(connection, True)
    connection.connectionLost()
    source.reactor.advance(60)
    assert len(connection.inlet.frames) == 1
    if is_cut_off:
        connection.cut_off("truncated", "the collector stopped")
        source.reactor.advance(0)
    else:
        pause(connection, False)
    expected = (messages[:1], ["truncated"] * 2) if is_cut_off else (messages, [])
    assert (connection.inlet.frames, connection.inlet.reasons) == expected
    assert (source.connections, connection.inlet.feeds, source.partial.size) == (set(), set(), 0)


def test_unfinished_messages_count_against_the_budget_of_all_connections(source, monkeypatch):
    monkeypatch.setattr(connections, "MAX_PARTIAL_BYTES", 25_000)
    start = raw.frame(raw.DATA, struct.pack(">BI", 0, 1 << 20) + bytes(10_000), stream_id=1)
    peers = [connect(source) for _ in range(3)]
    for peer in peers:
        source.reactor.advance(1)
        peer.dataReceived(start)
    assert [(peer.transport.disconnected, peer.inlet.reasons) for peer in peers] == [
        *((True, ["stalled"]), (False, []), (False, []))
    ]


def test_a_peer_that_never_reads_is_cut_off(source):
    connection = connect(source)
    connection.transport.producer.pauseProducing()
    for _ in range(4):
        assert not connection.transport.disconnected
        source.reactor.advance(1)
        connection.dataReceived(raw.frame(raw.PING, bytes(8)) * 1000)
    assert (connection.transport.disconnected, connection.end.error) == (True, "it doesn't read what it is sent")


def test_only_a_steady_trickle_rests(source):
    connection, ((leaf, _),) = connect(source), raw.writes([b"leaf"])
    states = []
    for wait in (1, 1, 0.001):
        source.reactor.advance(wait)
        connection.dataReceived(leaf)
        states.append(connection.transport.producerState)
    source.reactor.advance(0.05)
    assert [*states, connection.transport.producerState] == ["producing", "producing", "paused", "producing"]


def test_a_stop_waits_for_a_resting_connection_and_lets_it_rest_no_more(source):
    connection, ((leaf, _),) = connect(source), raw.writes([b"leaf"])
    for _ in range(2):
        connection.dataReceived(leaf)
    source.context.stop_began = since = 0.001
    assert (connection.transport.producerState, connection.is_quiet(since)) == ("paused", False)
    source.reactor.advance(1)
    assert not connection.is_quiet(since)  # It has had no turn to read what came meanwhile.
    for _ in range(3):
        connection.dataReceived(leaf)
    assert connection.transport.producerState == "producing"


@pytest.mark.parametrize("is_reset", [False, True])
def test_a_call_gets_its_status_only_once_its_messages_are_synced(source, is_reset):
    source.inlets = {"gnmi": (inlet := Inlet())}
    connection = dialout._DialoutConnection(source, inlet, "192.0.2.1", GrpcServer())
    connection.makeConnection(transport := Transport())
    connection.dataReceived(raw.GREETING + raw.request(JUNOS_PATH))
    transport.clear()
    connection.dataReceived(raw.frame(raw.DATA, b"\0\0\0\0\4leaf", raw.END_STREAM, 1))
    if is_reset:
        connection.dataReceived(raw.frame(raw.RESET, bytes(4), stream_id=1))
    source.reactor.advance(10)
    assert (inlet.frames, transport.value(), connection.is_quiet(5)) == ([b"leaf"], b"", False)
    inlet.syncs.pop().callback(0)
    source.reactor.advance(0)
    assert transport.value()[3:5] == (b"" if is_reset else bytes([raw.HEADERS, raw.END_HEADERS | raw.END_STREAM]))
    assert connection.is_quiet(11)


def test_in_a_stop_a_device_is_asked_once_to_make_no_more_calls_and_may_finish_its_own(source):
    source.inlets, ((leaf, _),) = {"gnmi": (inlet := Inlet())}, raw.writes([b"leaf"])
    connection = dialout._DialoutConnection(source, inlet, "192.0.2.1", GrpcServer())
    connection.makeConnection(transport := Transport())
    connection.dataReceived(raw.GREETING + raw.request(JUNOS_PATH))
    transport.clear()
    source.context.stop_began = 1
    for _ in range(2):
        connection.dataReceived(leaf)
    assert (transport.value(), inlet.frames) == (raw.frame(raw.GOAWAY, b"\x7f\xff\xff\xff" + bytes(4)), [b"leaf"] * 2)


class Device:
    """A gNMI target that we have dialled."""

    def __init__(self, source, interval, *responses):
        dial = dialin.Dial(
            "r1:1", dialin.SubscriptionRequest(Subscribe(targets=(), paths=("/a",), interval=interval, tls=False))
        )
        target = SimpleNamespace(dial=dial, inlet=Inlet(), saw_data=lambda: None)
        self.connection, self.clock = subscriptions._DialledConnection(source, target), source.reactor
        self.connection.makeConnection(Transport())
        if responses:
            self.connection.dataReceived(raw.frame(raw.SETTINGS) + raw.frame(raw.SETTINGS, flags=1))
            self.send(*responses)

    def send(self, *responses):
        self.connection.dataReceived(b"".join(data for data, _ in raw.writes(responses)))

    def lasts(self, seconds, answers=True):
        """Return after how many seconds it is given up, or None if it lasts so long."""
        transport = self.connection.transport
        for second in range(1, seconds + 1):
            transport.clear()
            self.clock.advance(1)
            if transport.disconnected:
                assert self.connection.end.ending.reason == "timeout"
                return second
            if answers and raw.frame(raw.SETTINGS) in transport.value():
                self.connection.dataReceived(raw.frame(raw.SETTINGS, flags=1))
        return None


LEAF, SYNC = gnmi_leaf("a", 1), b"\x18\x01"


@pytest.mark.parametrize(
    ("interval", "responses", "answers", "lasts"),
    [
        (None, [], False, 10),
        (None, [LEAF, SYNC], False, 60),
        (None, [LEAF, SYNC], True, None),
        (10, [LEAF, SYNC], True, 100),
        (600, [LEAF], True, 1870),
        (10, [SYNC], True, None),
    ],
)
def test_a_target_that_hangs_is_told_from_one_with_nothing_to_say(source, interval, responses, answers, lasts):
    assert Device(source, interval, *responses).lasts(3600, answers) == lasts


def test_neither_a_pause_nor_a_stall_of_ours_is_blamed_on_a_target(source):
    device = Device(source, 10, LEAF)
    for _ in range(5):
        assert device.lasts(60) is None
        device.send(LEAF)
    source.reactor.advance(1000)
    pause(device.connection, True)
    assert device.lasts(1000) is None
    pause(device.connection, False)
    assert device.lasts(1000) == 90
