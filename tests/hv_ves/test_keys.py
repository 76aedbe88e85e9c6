"""A record's key decides its partition, so it must be what Java's protobuf writes, to the byte."""

import random
import subprocess
from pathlib import Path

import pyarrow as pa

from pbtwist import ves
from pbtwist.decoding.ves_headers import read_keys
from pbtwist.wire.framing import write_varint
from testbed import jvm
from tests.support import need


def unknown_field(rng, depth=0):
    """The numbers recur, and some are those of known fields, which another wire type makes unknown."""
    number = rng.choice([2, 5, 20, 21, 100, 3000, 2**29 - 1])
    kind = rng.choice([0, 1, 5] + [2] * (number > 19) + [3] * (depth < 2))
    value = write_varint(rng.getrandbits(rng.choice([3, 20, 64])))
    if kind == 0 and len(value) < 9 and rng.random() < 0.3:
        value = value[:-1] + bytes([value[-1] | 0x80, 0])  # This is the same number, in one more byte.
    elif kind in (1, 5):
        value = rng.randbytes(8 if kind == 1 else 4)
    elif kind == 2:
        value = write_varint(size := rng.choice([0, 3, 200])) + rng.randbytes(size)
    elif kind == 3:
        value = b"".join(unknown_field(rng, depth + 1) for _ in range(3)) + write_varint(number << 3 | 4)
    return write_varint(number << 3 | kind) + value


def test_headers_with_unknown_fields_in_any_order_get_javas_keys():
    need(jvm.available(), "Java and Maven, to run Java's protobuf")
    rng, headers = random.Random(1), []
    for number in range(500):
        known = ves.event("perf3gpp", f"gnb-{number}", sequence=number).commonEventHeader.SerializeToString()
        pieces = [known, *(unknown_field(rng) for _ in range(number % 5))]
        headers.append(b"".join(rng.sample(pieces, len(pieces))))
    events = pa.array([b"\x0a" + write_varint(len(each)) + each + b"\x12\x01x" for each in headers])

    java = [
        "java",
        "-cp",
        jvm.classpath("com.google.protobuf:protobuf-java:3.21.12"),
        Path(__file__).with_name("Keys.java"),
    ]
    lines = "\n".join(each.hex() for each in [ves.CommonEventHeader.DESCRIPTOR.file.serialized_pb, *headers])
    expected = subprocess.run(java, input=lines, capture_output=True, text=True, check=True).stdout.split()
    assert [key.hex() for key in read_keys([events])[0]] == expected
    assert (
        sum(ves.CommonEventHeader.FromString(each).SerializeToString().hex() not in expected for each in headers) > 200
    )
