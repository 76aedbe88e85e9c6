"""What a gRPC connection does in states that real sockets reach only by chance, or after many megabytes."""

import gzip
import struct
from types import SimpleNamespace

import pytest
from twisted.internet.task import Clock
from twisted.internet.testing import StringTransport

from pbtwist.sources import connections
from pbtwist.sources.grpc import GrpcConnection
from pbtwist.wire.dialout import JUNOS_PATH
from pbtwist.wire.grpc import GrpcServer
from testbed import grpc_sender as raw


class Transport(StringTransport):
    def setTcpNoDelay(self, enabled):
        pass


class Inlet:
    def __init__(self):
        self.frames, self.reasons, self.feeds = [], [], set()
        self.attach, self.detach = self.feeds.add, self.feeds.remove

    def add(self, feed, frames, *_):
        self.frames += frames

    def refuse(self, faults, _):
        self.reasons += [fault.reason for fault in faults]


@pytest.fixture
def source():
    partial = connections.PartialFrames()
    partial.sources.append(SimpleNamespace(reactor=Clock(), connections=set(), partial=partial, lost=lambda *_: None))
    return partial.sources[0]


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
