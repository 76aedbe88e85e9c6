import random
import struct

import pytest

from pbtwist.wire.cisco_headers import XrFramer, open_datagram, xr_frame
from pbtwist.wire.framing import MAX_FRAME


def xr(payload, kind=1, encoding=1, flags=0):
    return struct.pack(">HHHHI", kind, encoding, 1, flags, len(payload)) + payload


def nx_os(payload, encoding=1):
    return struct.pack(">BBHH", 1, encoding, len(payload), 0) + payload


def read(stream, size):
    framer = XrFramer()
    results = [framer.feed(stream[at : at + size]) for at in range(0, len(stream), size)]
    faults = [fault for _, faults in results for fault in faults] + framer.abandon("truncated", "it ended")
    return [frame for frames, _ in results for frame in frames], [fault.reason for fault in faults]


@pytest.mark.parametrize("size", [1, 7, 1000, 10**6])
def test_a_stream_gives_its_messages_without_heartbeats(size):
    rng = random.Random(size)
    first, second = rng.randbytes(3000), rng.randbytes(1)
    stream = xr(first) + xr(b"beat", kind=2) + xr(b"zlib", flags=1) + xr(b"{}", encoding=2) + xr_frame(second)
    assert read(stream + xr(first)[:-1], size) == ([first, b"{}", second], ["malformed", "truncated"])


def test_an_oversize_frame_is_skipped_and_another_protocol_ends_the_stream():
    stream = xr(bytes(MAX_FRAME + 1)) + xr(b"good") + b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + xr(b"unreached")
    assert read(stream, 1 << 16) == ([b"good"], ["oversize", "malformed"])


def test_datagrams_of_both_systems():
    assert [open_datagram(each) for each in (xr(b"a"), nx_os(b"b"), nx_os(b"{}", 2), xr(b"", kind=2))] == [
        *(b"a", b"b", b"{}", None)
    ]
    bad = (xr(b"abc")[:-1], nx_os(b"abc")[:-1], nx_os(b"a") + b"b", xr(b"a", flags=1), b"", b"\x0a\x0cbare message")
    assert [open_datagram(each).reason for each in bad] == ["truncated"] * 2 + ["malformed"] * 4
