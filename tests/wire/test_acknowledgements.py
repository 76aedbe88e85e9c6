import random
from itertools import pairwise

import pytest
from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError

from pbtwist.wire.acknowledgements import (
    COUNT,
    GREETING,
    REQUEST,
    BrokenExchange,
    CountReader,
    Request,
    may_become_request,
    read_request,
)
from pbtwist.wire.cisco_headers import XrFramer
from pbtwist.wire.framing import PREFIXES, LengthFramer
from pbtwist.wire.tallies import Tallies
from pbtwist.wire.wtp import WtpFramer

ASKING = Request(bytes(range(16)), 7)


def test_a_request_is_known_only_when_it_is_whole():
    data = ASKING.to_bytes()
    assert all(may_become_request(data[:end]) for end in range(len(data)))
    assert not may_become_request(data)
    assert read_request(data) == ASKING
    for bad in (data + b"\0", Request(ASKING.sender, 2**64 - 1).to_bytes()):
        with pytest.raises(BrokenExchange):
            read_request(bad)


def test_no_framing_reads_a_request_as_a_message():
    for framer in (LengthFramer("len32"), LengthFramer("varint"), XrFramer(), WtpFramer(lambda: 1 << 20)):
        assert framer.feed(ASKING.to_bytes())[0] == []
        assert framer.broken
    with pytest.raises(DecodeError):
        Empty.FromString(REQUEST[2:].ljust(0xFFFF))


@pytest.mark.parametrize("framing", PREFIXES)
def test_no_whole_frame_is_held_back_or_taken_for_a_request(framing):
    for length in (0, 1, 127, 255, 16_383, 0xFFFF):
        stream = PREFIXES[framing].write(length) + b"\xff" * length
        assert not may_become_request(stream)
        assert read_request(stream) is None


def test_counts_are_read_however_they_are_split():
    data = GREETING + b"".join(map(COUNT.pack, (3, 500, 2**40))) + b"\0\0"
    for seed in range(50):
        dice, reader = random.Random(seed), CountReader()
        cuts = [0, *sorted(dice.sample(range(1, len(data)), dice.randrange(len(data) - 1))), len(data)]
        for start, end in pairwise(cuts):
            is_new = end >= 16 and end // 8 > start // 8
            assert reader.feed(data[start:end]) == ((3, 500, 2**40)[end // 8 - 2] if is_new else None)
    with pytest.raises(BrokenExchange):
        CountReader().feed(b"HTTP/1.1 400")


class Connection:
    """It holds the frames and counts that are on their way. A frame is just its number."""

    def __init__(self, request):
        self.request, self.frames, self.counts = request, [], []
        self.tally = self.next = None
        self.is_open = True

    def acknowledge(self, count):
        self.counts.append(count)

    def dismiss(self):
        self.is_open = False


@pytest.mark.parametrize("seed", range(30))
def test_each_frame_is_synced_once_and_in_order_whatever_breaks(seed):
    """Old connections stay readable, requests are read in any order, and a crash loses what is unsynced."""
    dice, key = random.Random(seed), ASKING.sender.hex()
    disk, notes, unsynced, tallies = [], {}, [], Tallies({})
    acknowledged, connections = 0, []
    for _ in range(2000):
        step = dice.choices(["connect", "write", "read", "sync", "hear", "close", "crash"], [2, 9, 14, 6, 9, 1, 0.5])[0]
        if step == "connect" or not connections:
            connections = [*connections[-3:], Connection(Request(ASKING.sender, acknowledged))]
        own, other = connections[-1], dice.choice(connections)
        if step == "write" and own.next is not None:
            own.frames.append(own.next)
            own.next += 1
        elif step == "read" and other.is_open and not other.tally:
            other.tally = tallies.join(other.request, "::1", other)
        elif step == "read" and other.is_open and other.frames:
            unsynced.append((other.frames.pop(0), other.tally.take(1)))
        elif step == "sync" and unsynced:
            frame, notes[key] = unsynced.pop(0)
            disk.append(frame)
            tallies.committed(key, notes[key])
        elif step == "hear" and own.counts:
            acknowledged = own.counts.pop(0)
            own.next = acknowledged if own.next is None else own.next
        elif step == "close" and other.is_open and other.tally:
            other.dismiss()
            tallies.leave(other.tally, other)
        elif step == "crash":
            unsynced, tallies = [], Tallies(notes)
            for each in connections:
                each.dismiss()
        assert acknowledged <= len(disk)
    assert disk == list(range(len(disk)))
    assert len(disk) > 10


def test_a_flood_of_senders_pushes_out_only_its_own_oldest():
    tallies, notes = Tallies({}, limit=100), {}

    def visit(number, address, leave=True, sync=True):
        connection = Connection(Request(number.to_bytes(16), 0))
        tally = tallies.join(connection.request, address, connection)
        notes[tally.key] = tally.take(1)
        if sync:
            tallies.committed(tally.key, notes[tally.key])
        if leave:
            tallies.leave(tally, connection)
        for key in tallies.shrink():
            del notes[key]
        return connection.counts[0]

    visit(0, "10.0.0.1")
    visit(1, "10.0.0.2", leave=False)
    visit(2, "10.0.0.2", sync=False)
    for number in range(3, 1000):
        visit(number, "10.0.0.2")
        assert len(tallies) == len(notes) <= 100
    tallies = Tallies(notes, limit=100)
    assert [visit(number, "10.0.0.3") for number in (0, 1, 2, 3, 950)] == [1, 1, 1, 0, 1]
