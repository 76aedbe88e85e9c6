import random

import pytest

from pbtwist.wire.framing import KEPT_BYTES, MAX_FRAME, PREFIXES, LengthFramer


def read(framing, pieces):
    framer, frames, faults = LengthFramer(framing), [], []
    for piece in pieces:
        more, bad = framer.feed(piece)
        frames, faults = frames + more, faults + bad
    return frames, [fault.reason for fault in faults + framer.abandon("truncated", "it ended")]


def cut(data, rng, pieces):
    places = sorted(rng.randrange(len(data) + 1) for _ in range(pieces))
    return [data[start:end] for start, end in zip([0, *places], [*places, len(data)], strict=True)]


@pytest.mark.parametrize("framing", PREFIXES)
@pytest.mark.parametrize("seed", range(5))
def test_frames_are_the_same_however_the_stream_is_cut(framing, seed):
    rng = random.Random(seed)
    frames = [rng.randbytes(rng.choice([0, 1, 127, 128, 300, 16384])) for _ in range(12)]
    stream = b"".join(PREFIXES[framing].write(len(frame)) + frame for frame in frames)
    for pieces in ([stream], [stream[i : i + 1] for i in range(len(stream))], cut(stream, rng, 20)):
        assert read(framing, pieces) == (frames, [])
    assert read(framing, [stream + PREFIXES[framing].write(200) + b"short"]) == (frames, ["truncated"])
    assert read(framing, [stream + b"\x81"]) == (frames, ["truncated"])


@pytest.mark.parametrize("framing", ["len32", "varint"])
def test_an_oversize_frame_is_skipped_without_being_held(framing):
    frames = [b"before", bytes(MAX_FRAME + 1), b"after", bytes(MAX_FRAME)]
    stream = b"".join(PREFIXES[framing].write(len(frame)) + frame for frame in frames)
    for pieces in ([stream], cut(stream, random.Random(1), 30)):
        assert read(framing, pieces) == ([frames[0], *frames[2:]], ["oversize"])
    framer = LengthFramer(framing)
    (fault,) = framer.feed(stream[: MAX_FRAME // 2])[1]
    assert (framer.buffered, len(fault.data)) == (0, KEPT_BYTES)


@pytest.mark.parametrize(("framing", "garbage"), [("len32", b"GET / HTTP/1.1\r\n"), ("varint", b"\xff" * 12)])
def test_an_absurd_length_ends_the_stream(framing, garbage):
    good = PREFIXES[framing].write(2) + b"ok"
    framer = LengthFramer(framing)
    frames, (fault,) = framer.feed(good + garbage + good)
    assert (frames, fault.data, framer.broken) == ([b"ok"], garbage + good, True)
    assert framer.feed(good) == ([], [])
