"""Streams of length-prefixed messages to send, and the yardstick's speed on its own two."""

import importlib.util
import json
import random
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from testbed.collector import len32

YARDSTICK = Path(__file__).with_name("yardstick")
SIZES = {"small": (100_000, 3), "wide": (3000, 133)}  # messages in one pass, and rows in each


class Workload(NamedTuple):
    messages: list[bytes]
    rows: int


@cache
def yardstick_module() -> Any:
    spec = importlib.util.spec_from_file_location("yardstick_workloads", YARDSTICK / "workloads.py")
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@cache
def standard(name: str) -> Workload:
    count, rows = SIZES[name]
    return Workload(list(yardstick_module().envelopes(name, count)), count * rows)


@cache
def _program() -> tuple[tempfile.TemporaryDirectory[str], Path]:
    folder = tempfile.TemporaryDirectory()
    program = Path(folder.name, "reflect")
    command = ["g++", "-O2", "-std=c++17", YARDSTICK / "reflect.cc", "-lprotobuf", "-pthread", "-o", program]
    try:
        subprocess.run(command, check=True)
    except (OSError, subprocess.CalledProcessError):
        raise SystemExit("The yardstick needs g++ and protobuf's C++ library (libprotobuf-dev on Debian).") from None
    return folder, program


def yardstick(name: str, *flags: str) -> float:
    """Return its rows per CPU-second, measured now. With "--parse-only", those are of protobuf's parser alone."""
    program = _program()[1]
    file = program.with_name(f"{name}.len32")
    if not file.exists():
        file.write_bytes(len32(standard(name).messages))
    return json.loads(subprocess.check_output([program, file, *flags]))["rows_per_cpu_s"]


def _envelopes(files: bytes | None, name: str, payloads: Iterable[bytes]) -> Iterator[bytes]:
    module = yardstick_module()
    envelope = _envelope_class()
    for i, data in enumerate(payloads):
        fields = {"timestamp": module.START_US + i * 1000, "type_name": name, "message_data": data}
        yield envelope(proto_files=files, **fields).SerializeToString()


@cache
def _envelope_class() -> Any:
    return yardstick_module().compile_proto(yardstick_module().ENVELOPE)[1]["Envelope"]


def many_types(types: int, count: int) -> Workload:
    """`small`, under that many names and schemas, in random order."""
    module, rng = yardstick_module(), random.Random(1)
    files, classes = module.compile_proto(module.SMALL)
    payloads = [module.small(classes["TestMessage"], i, rng).SerializeToString() for i in range(count)]
    messages: list[bytes] = []
    for number in range(types):
        name = f"Test{number:07}"  # as long as "TestMessage", so that it can be swapped in the bytes
        messages += _envelopes(files.replace(b"TestMessage", name.encode()), name, payloads[number::types])
    rng.shuffle(messages)
    return Workload(messages, count * 3)


def large_schema(count: int) -> Workload:
    """`small` in a 1 MB descriptor set, which comes with the first message of every 10,000."""
    module, rng = yardstick_module(), random.Random(1)
    fields = " ".join(f"optional uint64 a_counter_of_some_kind_{i} = {i};" for i in range(1, 21))
    files, classes = module.compile_proto(module.SMALL + "".join(f"message T{i} {{ {fields} }}" for i in range(1450)))
    assert len(files) > 1_000_000
    payloads = [module.small(classes["TestMessage"], i, rng).SerializeToString() for i in range(count)]
    messages = list(_envelopes(None, "TestMessage", payloads))
    messages[::10_000] = _envelopes(files, "TestMessage", payloads[::10_000])
    return Workload(messages, count * 3)


_KINDS = """syntax = "proto3";
import "google/protobuf/any.proto"; import "google/protobuf/struct.proto"; import "google/protobuf/timestamp.proto";
message Reading { string unit = 1; double value = 2; }
message M { string host = 1; map<string, uint64> counters = 2; repeated google.protobuf.Any readings = 3;
  string text = 4; google.protobuf.Timestamp at = 5; google.protobuf.Struct labels = 6; repeated uint32 bins = 7; }"""


def _add_readings(message: Any, rng: random.Random, classes: dict[str, Any]) -> None:
    for _ in range(10):
        message.readings.add().Pack(classes["Reading"](unit="volt", value=rng.random()))


KINDS: dict[str, tuple[Callable[[Any, random.Random, dict[str, Any]], object], int]] = {
    "maps of 20 entries": (lambda m, rng, _: m.counters.update({f"c{i}": rng.getrandbits(40) for i in range(20)}), 21),
    "10 `Any`s": (_add_readings, 11),
    "4 KB strings": (lambda m, rng, _: setattr(m, "text", rng.randbytes(2048).hex()), 1),
    "a `Timestamp`": (lambda m, rng, _: m.at.FromNanoseconds(18 * 10**17 + rng.getrandbits(40)), 1),
    "a `Struct` of 5": (lambda m, rng, _: m.labels.update({f"k{i}": rng.random() for i in range(5)}), 1),
    "lists of 64 numbers": (lambda m, rng, _: m.bins.extend(rng.getrandbits(12) for _ in range(64)), 1),
}


def of_kind(kind: str, count: int) -> Workload:
    """Each 16th message carries the schema, as from a Sender."""
    (fill, rows), rng = KINDS[kind], random.Random(1)
    files, classes = yardstick_module().compile_proto(_KINDS)
    payloads = []
    for i in range(count):
        fill(message := classes["M"](host=f"host{i % 1000}"), rng, classes)
        payloads.append(message.SerializeToString())
    messages = list(_envelopes(None, "M", payloads))
    messages[::16] = _envelopes(files, "M", payloads[::16])
    return Workload(messages, count * rows)
