import random

import pytest

from pbtwist.wire.wtp import WtpFramer, frame

GOOD = bytes.fromhex("aa 01 00 000000 0001 00000002") + b"ok"


def feed(chunks, limit=100):
    framer, frames, reasons = WtpFramer(lambda: limit), [], []
    for chunk in chunks:
        whole, faults = framer.feed(chunk)
        frames += whole
        reasons += [fault.reason for fault in faults]
    return frames, reasons, framer.broken


def test_a_frame_has_onaps_layout():
    assert frame(b"ok") == GOOD


@pytest.mark.parametrize(
    ("middle", "outcome"),
    [
        ("aa 01 ff abcdef 0001 00000001 78", ([b"ok", b"x", b"ok"], [], False)),
        ("aa 01 00 000000 0001 00000064" + "78" * 100, ([b"ok", b"x" * 100, b"ok"], [], False)),
        ("aa 02 00 000000 0001 00000001 78", ([b"ok", b"ok"], ["invalid"], False)),
        ("aa 01 00 000000 0101 00000001 78", ([b"ok", b"ok"], ["invalid"], False)),
        ("aa 01 00 000000 0001 00000000", ([b"ok", b"ok"], ["invalid"], False)),
        ("ab", ([b"ok"], ["invalid_marker"], True)),
        ("aa 01 00 000000 0001 00000065", ([b"ok"], ["too_big_payload"], True)),
        ("aa 01 00 000000 0001 ffffffff", ([b"ok"], ["too_big_payload"], True)),
    ],
)
def test_whole_or_byte_by_byte(middle, outcome):
    data = GOOD + bytes.fromhex(middle) + GOOD
    assert feed([data]) == outcome
    assert feed(data[at : at + 1] for at in range(len(data))) == outcome


def test_a_bad_marker_needs_no_more_bytes():
    assert feed([b"G"]) == ([], ["invalid_marker"], True)


def test_how_a_damaged_stream_is_cut_into_reads_makes_no_difference():
    chance = random.Random(1)
    for _ in range(500):
        data = bytearray(b"".join(frame(chance.randbytes(chance.randrange(30))) for _ in range(8)))
        data[chance.randrange(len(data))] = chance.randrange(256)
        cuts = sorted(chance.sample(range(len(data)), 6))
        reads = [bytes(data[a:b]) for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        assert feed(reads) == feed([bytes(data)])


def test_large_and_small_events_come_whole_from_reads_of_any_size():
    chance = random.Random(1)
    for _ in range(200):
        events = [chance.randbytes(chance.choice([0, 1, 300, 1024, 1025, 8192])) for _ in range(12)]
        data = b"".join(map(frame, events))
        cuts = sorted(chance.sample(range(len(data)), chance.randrange(30)))
        reads = [data[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        assert feed(reads, 8192) == (list(filter(None, events)), ["invalid"] * events.count(b""), False)
