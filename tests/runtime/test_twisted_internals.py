"""Each of these fails if Twisted stops working as `twisted_internals` assumes."""

import socket
import time

import pytest
from twisted.internet import tcp
from twisted.internet.protocol import DatagramProtocol, Factory, Protocol
from twisted.internet.selectreactor import SelectReactor
from twisted.internet.ssl import CertificateOptions
from twisted.internet.testing import MemoryReactorClock, StringTransport
from twisted.protocols.tls import TLSMemoryBIOFactory

from pbtwist.runtime import twisted_internals


class Recorder(Protocol):
    def __init__(self):
        self.reads = []

    def dataReceived(self, data):
        self.reads.append(data)


class DatagramRecorder(DatagramProtocol):
    def __init__(self):
        self.reads = []

    def datagramReceived(self, datagram, addr):
        self.reads.append(datagram)


@pytest.fixture
def reactor():
    yield (reactor := SelectReactor())
    reactor.disconnectAll()


def test_timers_go_by_the_reactors_seconds(reactor):
    reactor.seconds = lambda: next(times)
    times = iter([5000.0])  # Any later reading of the time of day would fail.
    twisted_internals.steady_timers(reactor)
    fired = []
    assert 5000 <= reactor.callLater(0, fired.append, time.monotonic()).getTime() < 5100
    reactor.runUntilCurrent()
    assert fired


def test_the_size_of_a_read(reactor):
    ours, theirs = socket.socketpair()
    recorder = Recorder()
    with ours, theirs:
        reactor.adoptStreamConnection(ours.fileno(), ours.family, Factory.forProtocol(lambda: recorder))
        twisted_internals.set_read_size(recorder.transport, 3)
        theirs.sendall(b"abcde")
        recorder.transport.doRead()
    assert recorder.reads == [b"abc"]


def test_the_budget_of_a_udp_port(reactor):
    port = reactor.listenUDP(0, recorder := DatagramRecorder(), "127.0.0.1")
    twisted_internals.set_datagram_budget(port, 20)
    with socket.socket(type=socket.SOCK_DGRAM) as sock:
        for _ in range(5):
            sock.sendto(bytes(10), ("127.0.0.1", port.getHost().port))
    port.doRead()
    assert len(recorder.reads) == 2


def test_all_that_wait_are_accepted_after_a_trickle(reactor):
    accepted = []
    port = reactor.listenTCP(0, Factory.forProtocol(lambda: accepted.append(1) or Protocol()), interface="127.0.0.1")
    address = "127.0.0.1", port.getHost().port
    socket.create_connection(address).close()
    port.doRead()
    for _ in range(30):
        socket.create_connection(address).close()
    twisted_internals.accept_waiting(port)
    assert len(accepted) == 31


def test_the_connection_below_tls():
    recorder, below = Recorder(), StringTransport()
    TLSMemoryBIOFactory(CertificateOptions(), False, Factory.forProtocol(lambda: recorder)).buildProtocol(
        None
    ).makeConnection(below)
    assert twisted_internals.below_tls(recorder.transport) is twisted_internals.below_tls(below) is below


def test_the_socket_below_tls():
    recorder = Recorder()
    with socket.socket() as sock:
        tls = TLSMemoryBIOFactory(CertificateOptions(), False, Factory.forProtocol(lambda: recorder)).buildProtocol(
            None
        )
        tls.makeConnection(below := tcp.Connection(sock, tls, MemoryReactorClock()))
        assert twisted_internals.socket_of(recorder.transport) is twisted_internals.socket_of(below) is sock
