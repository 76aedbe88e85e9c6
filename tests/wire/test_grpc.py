"""Our gRPC without sockets. Its peer is h2's own client, or frames that no library would write."""

import gzip
import random
import struct
import tracemalloc
import zlib
from collections import defaultdict

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from h2.config import H2Configuration
from h2.connection import H2Connection

from pbtwist.wire.dialout import CISCO_PATH, HUAWEI_PATH, JUNOS_PATH, MAX_PACKED, CiscoRequest, HuaweiRequest
from pbtwist.wire.framing import MAX_FRAME, PREFIXES
from pbtwist.wire.gnmi_paths import parse_path
from pbtwist.wire.grpc import GrpcClient, GrpcServer
from pbtwist.wire.grpc_messages import prefixed
from pbtwist.wire.http2 import CONTROL_RATE
from pbtwist.wire.protofiles import compile_protos
from testbed import grpc_sender as raw
from tests.support import ROOT


def compressed(data):
    return struct.pack(">BI", 1, len(data)) + data


class Link:
    """h2's client, which enforces the windows that it is given, joined to our server."""

    def __init__(self, rng=None):
        self.client, self.server, self.rng = H2Connection(), GrpcServer(), rng
        self.frames, self.faults, self.events = defaultdict(list), [], []
        self.is_paused = False
        self.client.initiate_connection()
        self.exchange()

    def call(self, path, *metadata):
        stream_id = self.client.get_next_available_stream_id()
        headers = [(":method", "POST"), (":scheme", "http"), (":authority", "a"), (":path", path), *metadata]
        self.client.send_headers(stream_id, headers)
        return stream_id

    def send(self, stream_id, data, padding=None):
        for at in range(0, len(data), 16_000):
            if self.client.local_flow_control_window(stream_id) < 16_384:
                self.exchange()
            self.client.send_data(stream_id, data[at : at + 16_000], pad_length=padding)

    def exchange(self):
        data = self.client.data_to_send()
        while True:
            size = self.rng.choice([1, 5, 9, 100, 20_000]) if self.rng else len(data)
            self.server.receive(data[:size], 0)
            self.keep(self.server.take(0 if self.is_paused else 1 << 40))
            if not (data := data[size:]):
                break
        assert self.server.error is None
        while self.server.unconfirmed:
            self.server.confirm(self.server.unconfirmed.pop())
        if not self.is_paused:
            self.server.http.grant(1 << 20)
        self.events += self.client.receive_data(self.server.http.outgoing())

    def keep(self, deliveries):
        for call, frames, faults in deliveries:
            self.frames[call.stream_id] += frames
            self.faults += [fault.reason for fault in faults]

    def seen(self, name):
        return [event for event in self.events if type(event).__name__ == name]


def outcome(path, *messages):
    """The frames and the faults of one whole call, whose messages already have their prefixes."""
    link = Link()
    link.send(stream_id := link.call(path), b"".join(messages))
    link.client.end_stream(stream_id)
    link.exchange()
    assert link.server.buffered == 0
    return link.frames[stream_id], link.faults


def test_the_shipped_descriptors_match_the_proto_file():
    shipped = FileDescriptorSet.FromString((ROOT / "pbtwist/wire/dialout.desc").read_bytes())
    assert shipped == compile_protos([ROOT / "protos" / "dialout.proto"]), (
        "In the repository's root, run: python -m grpc_tools.protoc -Iprotos -opbtwist/wire/dialout.desc dialout.proto"
    )


@pytest.mark.parametrize("seed", range(6))
def test_interleaved_and_padded_calls_give_their_messages_however_they_are_cut(seed):
    link = Link(rng := random.Random(seed))
    sizes = [0, 1, 110, 16_379, 16_384, 70_000]
    sent = {link.call(JUNOS_PATH): [rng.randbytes(rng.choice(sizes)) for _ in range(8)] for _ in range(3)}
    forms = [prefixed, prefixed, lambda data: compressed(gzip.compress(data)), lambda d: compressed(zlib.compress(d))]
    left = {key: b"".join(rng.choice(forms)(each) for each in messages) for key, messages in sent.items()}
    while left:
        stream_id, size = rng.choice(list(left)), rng.choice([1, 3, 200, 40_000])
        link.send(stream_id, left[stream_id][:size], rng.choice([None, 0, 7, 255]))
        left[stream_id] = left[stream_id][size:]
        if rng.random() < 0.1:
            link.client.ping(b"12345678")
        if not left[stream_id]:
            link.client.send_data(stream_id, b"", end_stream=True, pad_length=rng.choice([None, 3]))
            del left[stream_id]
    link.exchange()
    assert (link.frames, link.faults, link.server.buffered) == (sent, [], 0)
    assert [event.headers for event in link.seen("TrailersReceived")] == [[(b"grpc-status", b"0")]] * 3


def test_a_call_may_state_its_length_as_a_proxy_or_curl_does():
    link, data = Link(), prefixed(b"sample")
    link.send(stream_id := link.call(JUNOS_PATH, ("content-length", str(len(data)))), data)
    link.client.end_stream(stream_id)
    link.exchange()
    assert link.frames == {stream_id: [b"sample"]}
    assert [event.headers for event in link.seen("TrailersReceived")] == [[(b"grpc-status", b"0")]]


def test_a_call_goes_on_past_its_streams_first_window():
    server, client, payload = GrpcServer(), H2Connection(), raw.frame(raw.DATA, prefixed(bytes(16_379)), stream_id=1)
    client.initiate_connection()
    client.send_headers(1, [(":method", "POST"), (":scheme", "http"), (":authority", "a"), (":path", JUNOS_PATH)])
    server.receive(client.data_to_send() + payload * 2, 0)
    granted = 0
    for _ in range(1 << 11):  # That is 512 MiB.
        server.http.grant(1 << 18)
        events = client.receive_data(server.http.outgoing())
        granted += sum(event.delta for event in events if type(event).__name__ == "WindowUpdated" and event.stream_id)
        server.receive(payload * 16, 0)
        assert len(list(server.take(0))) in (1, 2)
    events = client.receive_data(server.http.outgoing())
    granted += sum(event.delta for event in events if type(event).__name__ == "WindowUpdated" and event.stream_id)
    assert (server.error, granted) == (None, (1 << 29) + 2 * 16_384)


def test_in_a_pause_pings_are_answered_and_nothing_is_granted_or_expanded():
    link = Link()
    link.is_paused = True
    messages = [b"plain", bytes(1 << 20), b"behind it", random.randbytes(50_000)]
    data = prefixed(messages[0]) + compressed(gzip.compress(messages[1])) + b"".join(map(prefixed, messages[2:]))
    link.send(stream_id := link.call(JUNOS_PATH), data)
    link.client.ping(b"12345678")
    link.exchange()
    assert (link.frames[stream_id], len(link.seen("PingAckReceived"))) == (messages[:1], 1)
    assert link.client.local_flow_control_window(stream_id) == 65_535 - len(data)
    link.is_paused = False
    link.exchange()
    assert link.frames[stream_id] == messages
    assert link.client.local_flow_control_window(stream_id) == 1 << 20


def test_a_reset_ends_one_call_and_a_goaway_ends_none():
    link = Link()
    first, second = link.call(JUNOS_PATH), link.call(JUNOS_PATH)
    link.send(first, prefixed(b"whole") + prefixed(b"cut short")[:-2])
    link.exchange()
    link.client.reset_stream(first)
    link.server.receive(raw.frame(raw.GOAWAY, bytes(8)), 0)
    link.client.ping(b"12345678")
    link.send(second, prefixed(b"other"))
    link.exchange()
    assert (link.frames, link.faults) == ({first: [b"whole"], second: [b"other"]}, ["truncated"])


@pytest.mark.parametrize("kept", [3, 12, 20])
def test_what_a_lost_connection_leaves_unfinished_is_reported_once(kept):
    server, data = GrpcServer(), raw.frame(raw.DATA, prefixed(b"0123456789"), stream_id=1)
    server.receive(raw.GREETING + raw.request(JUNOS_PATH) + data + data[:kept], 0)
    assert [each.frames for each in server.take(0)] == [[b"0123456789"]]
    faults = [fault.reason for each in server.abandon("truncated", "it closed") for fault in each.faults]
    assert (faults, server.buffered) == (["truncated"] * (kept > 9), 0)


def test_oversize_and_damaged_messages_are_skipped():
    good, packed = prefixed(b"good"), gzip.compress(b"some text")
    bad = [prefixed(bytes(MAX_FRAME + 1)), compressed(packed[:-3]), compressed(packed + b"x"), compressed(b"snappy")]
    assert outcome(JUNOS_PATH, good, *bad, good) == ([b"good"] * 2, ["oversize", *["malformed"] * 3])


def test_bombs_are_taken_one_at_a_time_in_bounded_memory():
    link, bomb = Link(), compressed(raw.gzip_bomb(100))
    link.send(stream_id := link.call(JUNOS_PATH), prefixed(bytes(60_000)))
    link.exchange()
    link.is_paused = True
    link.send(stream_id, bomb * 2 + compressed(gzip.compress(b"good")))
    link.exchange()
    tracemalloc.start()
    link.keep(link.server.take(1 << 20))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (link.faults, peak < 3 * MAX_FRAME) == (["oversize"], True)
    link.keep(link.server.take(1 << 20))
    link.keep(link.server.take(1 << 20))
    assert (link.faults, link.frames[stream_id][1:]) == (["oversize"] * 2, [b"good"])


def cisco(data, total=0, **more):
    return prefixed(CiscoRequest(data=data, total_size=total, **more).SerializeToString())


def test_ciscos_chunks_are_joined():
    whole = [cisco(b"ab", 5), cisco(b"cd", 5), cisco(b"e", 5), cisco(b"alone"), cisco(b"one", 3), cisco(b"")]
    assert outcome(CISCO_PATH, *whole) == ([b"abcde", b"alone", b"one"], [])
    broken = [cisco(b"ab", 5), cisco(b"next"), cisco(b"", errors=b"caf\xe9"), prefixed(b"\xff"), cisco(b"ab", 9)]
    assert outcome(CISCO_PATH, *broken) == ([b"next"], ["truncated", "device_error", "malformed", "truncated"])
    oversize = [cisco(bytes(1 << 20), 17 << 20)] * 17
    assert outcome(CISCO_PATH, *oversize, cisco(b"next")) == ([b"next"], ["oversize"])


def test_a_flood_of_faults_is_summed_up():
    assert outcome(CISCO_PATH, *[prefixed(b"\xff")] * 1000, cisco(b"good")) == ([b"good"], ["malformed"] * 101)


def pack(*messages):
    return b"".join(b"\x0a" + PREFIXES["varint"].write(len(each)) + each for each in messages)


def test_huaweis_payloads():
    requests = [
        {"data": b"one"},
        {"packed_data": pack(b"two", b"three" * 100)},
        {"data_json": b"{}"},
        {"request_id": 7},
        {"packed_data": pack(*[b""] * (MAX_PACKED + 1))},
        {"packed_data": pack(b"one", b"cut")[:-1]},
        {"packed_data": pack(b"one") + b"\x0a"},
    ]
    messages = [prefixed(HuaweiRequest(**each).SerializeToString()) for each in requests]
    assert outcome(HUAWEI_PATH, *messages) == (
        [b"one", b"two", b"three" * 100, b"{}"],
        ["oversize", "malformed", "malformed"],
    )


OPENED = raw.GREETING + raw.request(JUNOS_PATH)
PING = raw.frame(raw.PING, bytes(8))


@pytest.mark.parametrize(
    ("stream", "cause"),
    [
        (b"GET / HTTP/1.1\r\n", "doesn't speak gRPC"),
        (b"\x16\x03\x01\x02\x00", "speaks TLS"),
        (OPENED + raw.frame(raw.DATA, bytes(16_385), stream_id=1)[:9], "over the limit of 16,384"),
        (OPENED + raw.frame(raw.DATA, bytes(16_380), stream_id=1) * 5, "flow control"),
        (OPENED + raw.frame(raw.DATA, b"\x05abcd", raw.PADDED, 1), "more padding"),
        (OPENED + raw.frame(raw.DATA, b"<html>", stream_id=1), "starts with 0x3C"),
        (OPENED + raw.frame(raw.DATA, b"\0\xff\xff\xff\xff", stream_id=1), "over the limit of 16,777,216"),
        (OPENED + PING * CONTROL_RATE, "control frames"),
        (
            raw.GREETING + raw.frame(raw.HEADERS, bytes(9000), 0, 1) + raw.frame(9, bytes(9000), 0, 1),
            "headers are over",
        ),
        (raw.GREETING + b"".join(raw.request(JUNOS_PATH, 1 + 2 * n) for n in range(129)), "Max inbound streams"),
        (raw.GREETING + raw.frame(raw.HEADERS, b"\xff\xff", raw.END_HEADERS, 1), "rules of HTTP/2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_peer_that_breaks_the_rules_is_told_from_one_that_does_not(stream, cause):
    (server := GrpcServer()).receive(stream, 0)
    list(server.take(1))
    assert cause in server.error


def test_steady_pings_are_no_flood():
    (server := GrpcServer()).receive(OPENED, 0)
    for tick in range(30):
        server.receive(PING * (CONTROL_RATE // 20), tick / 10)
    assert server.error is None


@pytest.mark.parametrize(
    ("headers", "ending"),
    [
        ({"grpc-status": "3", "grpc-message": "no%20such path"}, ("invalid_argument", "no such path")),
        ({"grpc-status": "99"}, ("unknown", "UNKNOWN")),
        ({"grpc-status": "0"}, ("ended", "ended the subscription")),
        ({}, ("ended", "without a status")),
    ],
)
def test_a_client_sends_a_large_request_and_says_why_its_call_ended(headers, ending):
    request = random.randbytes(100_000)
    client, server = GrpcClient(("http", "a", "/b"), {}, request, b""), H2Connection(H2Configuration(client_side=False))
    server.initiate_connection()
    received = b""
    for _ in range(3):
        for event in server.receive_data(client.http.outgoing()):
            if type(event).__name__ == "DataReceived":
                received += event.data
                server.acknowledge_received_data(len(event.data), 1)
        client.receive(server.data_to_send(), 0)
    assert received == prefixed(request)
    server.send_headers(1, [(":status", "200"), ("content-type", "application/grpc"), *headers.items()], True)
    client.receive(server.data_to_send(), 0)
    assert client.ending.reason == ending[0]
    assert ending[1] in client.ending.detail


@pytest.mark.parametrize(
    ("text", "origin", "elements"),
    [
        ("/", "", []),
        ("a/b/", "", [("a", {}), ("b", {})]),
        ("openconfig:/a/*/...", "openconfig", [("a", {}), ("*", {}), ("...", {})]),
        ("Cisco-IOS-XR-ip:stats/b", "", [("Cisco-IOS-XR-ip:stats", {}), ("b", {})]),
        (r"/a[name=xe-0/0/0:1][id=x=[\]\\ y]/b", "", [("a", {"name": "xe-0/0/0:1", "id": "x=[]\\ y"}), ("b", {})]),
        (r"""/a[b = 1 ][c='x y'][d="2"][e=\'3\'\ ]""", "", [("a", {"b": "1", "c": "x y", "d": "2", "e": "'3' "})]),
    ],
)
def test_paths_as_people_write_them(text, origin, elements):
    assert parse_path(text) == {"origin": origin, "elem": [{"name": name, "key": keys} for name, keys in elements]}


@pytest.mark.parametrize("text", ["/a//b", "/a[name]", "/a[name=b", "/a[n=1]b", "/a b", "/a,/b"])
def test_a_path_that_cannot_be_read(text):
    with pytest.raises(ValueError, match="can't be read"):
        parse_path(text)
