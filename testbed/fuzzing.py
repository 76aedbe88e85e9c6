"""Our own parsers, as functions of bytes that must never raise. `python -m testbed.fuzz` drives them with atheris."""

import gzip
import json
import tempfile
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
from hpack import Encoder

from pbtwist import ves
from pbtwist.config.settings import Config
from pbtwist.core.ids import ROW_BITS
from pbtwist.core.rows import ID_LOW
from pbtwist.decoding.ves_headers import read_headers, read_keys
from pbtwist.query import layouts
from pbtwist.query.engine import Engine, Job, Limits
from pbtwist.query.errors import QueryError
from pbtwist.query.request import parse_query
from pbtwist.series.views import SeriesStore
from pbtwist.wire.cisco_headers import XrFramer, open_datagram, xr_frame
from pbtwist.wire.dialout import HUAWEI_PATH, NOKIA_PATH, SERVICES, CiscoRequest, HuaweiRequest
from pbtwist.wire.envelope import Envelope
from pbtwist.wire.framing import PREFIXES, Framer, LengthFramer
from pbtwist.wire.gnmi_paths import parse_path
from pbtwist.wire.grpc import GrpcClient, GrpcEnd, GrpcServer
from pbtwist.wire.grpc_messages import prefixed
from pbtwist.wire.protofiles import compile_protos
from pbtwist.wire.vendors import SubscribeRequest
from pbtwist.wire.wtp import WtpFramer
from testbed import grpc_sender as raw
from testbed import vendor_messages
from testbed.decoder import Decoder
from testbed.stores import make_store

_SCHEMA = """syntax = "proto2";
import "google/protobuf/any.proto"; import "google/protobuf/struct.proto"; import "google/protobuf/timestamp.proto";
import "google/protobuf/duration.proto"; import "google/protobuf/wrappers.proto"; import "telemetry_options.proto";
enum E { A = 0; B = 1; }
message M {
  optional string name = 1; optional uint64 n = 2 [(pbtwist.telemetry_options).is_timestamp = true];
  repeated sint32 list = 3; optional E e = 4; map<string, M> map = 5; oneof o { M m = 6; double d = 7; }
  repeated group G = 8 { required fixed32 x = 1; } optional google.protobuf.Any any = 9;
  repeated google.protobuf.Value json = 10; optional google.protobuf.Timestamp at = 11;
  repeated google.protobuf.Duration spans = 12; optional google.protobuf.StringValue text = 13;
  repeated float reals = 14 [packed = true]; repeated fixed64 words = 15; repeated bool flags = 16;
  repeated string names = 17; extensions 100 to 200;
}
extend M { optional M more = 100; }
"""
_PAYLOAD = bytes.fromhex(
    "0a0161 1005 1801 2001 2a070a016b12021001 32021002 430d0100000044 4a090a03782f4d12021003 52031a0178"
    "5a020801 62021005 6a030a0174 72040000803f 790100000000000000 800101 8a010178 a206021004"
)
_SMALL = (
    'syntax = "proto3"; enum E { A = 0; } message M { string name = 1; map<int32, E> map = 2; oneof o { M m = 6; } }'
)
_QUERIES = [
    {
        "select_fields": ["T=60", "name", "SUM(M.n) * 8 AS bits"],
        "where": [[{"name": "name", "value": "a", "op": 7}]],
        "top": 3,
    },
    {
        "select_fields": ["RATE(M.n)", "PERCENTILES(M.n)"],
        "filter": [{"name": "M.n", "value": 1, "value2": 9.5, "op": 3}],
    },
    {"select_fields": ["UUID", "list", "spans", "CLASS(T)"], "sort_fields": ["UUID"], "sort": 2, "limit": 5},
]


class Targets:
    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory()
        folder = Path(self._folder.name)
        (schema := folder / "m.proto").write_text(_SCHEMA)
        (small := folder / "small.proto").write_text(_SMALL)
        (compact := folder / "compact.proto").write_text(vendor_messages.COMPACT_SCHEMA)
        self._config = Config(schemas=(schema, compact))
        self._decoder = decoder = Decoder(self._config)
        store: Any = make_store(None, data_dir=folder)
        store._write(decoder.decode(_PAYLOAD, _PAYLOAD, kind="bare:M").parts)
        self._engine = Engine(SeriesStore(store), folder, Limits())

        files = compile_protos([small]).SerializeToString()
        event = ves.perf3gpp("nf", {"cell": {"a": 1, "b": 0.5, "c": None}}, eventId="1", lastEpochMicrosec=10**15)
        common = {"table": "StatTable.M.M", "start_time": "now-10m", "end_time": "now"}
        self.all: dict[str, tuple[Callable[[bytes], None], list[bytes]]] = {
            "framings": (self.framings, [prefix.write(3) + b"abc" + prefix.write(1) for prefix in PREFIXES.values()]),
            "envelopes": (self.envelopes, [_envelope(files, b"\x0a\1a"), _envelope(None, _PAYLOAD)]),
            "descriptor-sets": (lambda data: self.envelopes(_envelope(data, _PAYLOAD)), [files]),
            "payloads": (lambda data: self._among(data, b"", "bare:M"), [_PAYLOAD]),
            "ves-frames": (self.ves_frames, [ves.frame(event) * 2]),
            "ves-events": (self.ves_events, [event.SerializeToString()]),
            "cisco-headers": (self.cisco_headers, [xr_frame(b"abc") + xr_frame(b"d"), b"\1\1\0\3\0\0abc"]),
            "grpc-dial-out": (self.grpc_dial_out, _dial_out_seeds()),
            "grpc-dial-in": (self.grpc_dial_in, _dial_in_seeds()),
            "gnmi-paths": (self.gnmi_paths, [rb"openconfig:/a/b[name=x/1][id=\]]/c"]),
            **{
                f"{kind}-messages": (partial(self._among, good=seeds[0], kind=kind), seeds)
                for kind, seeds in vendor_messages.examples().items()
            },
            "query-terms": (self.query_terms, [b"name=a*", b"M.n=1<9", b"name~a.*", b"spans>=1e-9", b"e!=B"]),
            "queries": (self.queries, [json.dumps(common | query).encode() for query in _QUERIES]),
        }
        """By name: the function, and inputs to start from."""

    def framings(self, data: bytes) -> None:
        for framing in PREFIXES:
            _same_in_pieces(lambda framing=framing: LengthFramer(framing), data)

    def envelopes(self, data: bytes) -> None:
        self._among(data, _envelope(None, b""), "envelope")

    def ves_frames(self, data: bytes) -> None:
        _same_in_pieces(lambda: WtpFramer(lambda: 1000), data)

    def ves_events(self, data: bytes) -> None:
        good = self.all["ves-events"][1][0]
        events = pa.array([good, data, good], pa.binary())
        headers = read_headers(events)
        assert headers.faults.keys() <= {1}
        if not headers.faults:
            assert len(read_keys([events])[0]) == 3
            self._among(data, good, "ves:perf3gpp")

    def cisco_headers(self, data: bytes) -> None:
        _same_in_pieces(XrFramer, data)
        message = open_datagram(data)
        assert not isinstance(message, bytes) or data.endswith(message)

    def grpc_dial_out(self, data: bytes) -> None:
        _same_calls_in_pieces(GrpcServer, raw.GREETING + data)

    def grpc_dial_in(self, data: bytes) -> None:
        _same_calls_in_pieces(lambda: GrpcClient(("http", "a", "/b"), {}, b"request", b""), data)

    def gnmi_paths(self, data: bytes) -> None:
        try:
            path = parse_path(data.decode(errors="replace"))
        except ValueError:
            return
        SubscribeRequest(subscribe={"prefix": path}).SerializeToString()

    def query_terms(self, data: bytes) -> None:
        query = {"table": "M.M", "start_time": 0, "end_time": "now", "select_fields": ["T"]}
        self.queries(json.dumps(query | {"where": data.decode(errors="replace")}).encode())

    def queries(self, data: bytes) -> None:
        with suppress(QueryError):
            plan = self._engine.plan(parse_query(data, 1_800_000_001_000_000))
            with self._engine.answer(plan, layouts.contrail(plan), Job()) as answer:
                answer.seek(0)
                json.load(answer)

    def _among(self, frame: bytes, good: bytes, kind: str) -> None:
        """The frame gives rows or a reason, not both, and its neighbours give their rows."""
        self._decoder.forget()
        result = self._decoder.decode(good, frame, good, kind=kind, senders=["192.0.2.1", "192.0.2.2", "192.0.2.1"])
        with_rows = {low >> ROW_BITS & 3 for part in result.parts for low in part.columns[ID_LOW].to_pylist()}
        assert result.refusals.keys() <= {1}
        assert with_rows >= {0, 2}
        assert with_rows.isdisjoint(result.refusals)


def _envelope(files: bytes | None, payload: bytes) -> bytes:
    return Envelope(timestamp=10**15, proto_files=files, type_name=b"M", message_data=payload).SerializeToString()


def _same_in_pieces(make: Callable[[], Framer], data: bytes) -> None:
    outcomes = []
    for size in (len(data) + 1, 1, 7):
        framer = make()
        read = [framer.feed(data[at : at + size]) for at in range(0, len(data), size)]
        faults = [fault for _, faults in read for fault in faults] + framer.abandon("truncated", "")
        outcomes.append(([frame for frames, _ in read for frame in frames], [fault.reason for fault in faults]))
    assert outcomes[0] == outcomes[1] == outcomes[2]


def _same_calls_in_pieces(make: Callable[[], GrpcEnd], data: bytes) -> None:
    """Each call gives the same frames however the bytes are cut, and an end holds nothing once it is abandoned."""
    outcomes = []
    for size in (len(data) + 1, 7):
        end, frames = make(), defaultdict(list)
        for at in range(0, len(data), size):
            end.receive(data[at : at + size], 0)
            for delivery in end.take(1 << 30):
                frames[delivery.call.stream_id] += delivery.frames
            end.http.outgoing()
        assert end.buffered >= 0
        list(end.abandon("truncated", ""))
        assert end.buffered == 0
        outcomes.append(None if end.error else {key: own for key, own in frames.items() if own})
    assert None in outcomes or outcomes[0] == outcomes[1]


def _data_frames(*messages: bytes, stream_id: int = 1) -> bytes:
    """The last message comes compressed, in a padded frame."""
    packed = gzip.compress(messages[-1], mtime=0)
    last = raw.frame(raw.DATA, b"\2\1" + len(packed).to_bytes(4) + packed + b"\0\0", raw.PADDED, stream_id)
    return b"".join(raw.frame(raw.DATA, prefixed(each), 0, stream_id) for each in messages[:-1]) + last


_CONTROL_FRAMES = (
    raw.frame(raw.PING, bytes(8))
    + raw.frame(raw.WINDOW_UPDATE, b"\0\0\0\5", 0, 1)
    + raw.frame(raw.SETTINGS, b"\0\4\0\0\0\3")
    + raw.frame(raw.SETTINGS, flags=1)
    + raw.frame(0x0C)  # This is ORIGIN, an extension.
    + raw.frame(raw.GOAWAY, bytes(8) + b"bye")
)


def _dial_out_seeds() -> list[bytes]:
    chunks = [CiscoRequest(data=each, total_size=4).SerializeToString() for each in (b"ab", b"cd")]
    pack = HuaweiRequest(errors=b"e", packed_data=b"\n\1a\n\1b").SerializeToString()
    other = raw.request(NOKIA_PATH, 3, system_name="r1") + _data_frames(b"a", stream_id=3)
    endings = raw.frame(raw.DATA, b"", raw.END_STREAM, 1) + raw.frame(raw.RESET, bytes(4), 0, 3)
    return [
        raw.request(path)
        + _CONTROL_FRAMES
        + other
        + _data_frames(*([pack] if path == HUAWEI_PATH else chunks))
        + endings
        for path in (*SERVICES, "/unknown")
    ]


def _dial_in_seeds() -> list[bytes]:
    headers = Encoder().encode({":status": "200", "content-type": "application/grpc"}, huffman=False)
    trailers = Encoder().encode({"grpc-status": "3", "grpc-message": "a%20b"}, huffman=False)
    opened = raw.frame(raw.SETTINGS) + raw.frame(raw.HEADERS, headers, raw.END_HEADERS, 1) + _data_frames(b"a", b"b")
    return [
        opened + _CONTROL_FRAMES + raw.frame(raw.HEADERS, trailers, raw.END_HEADERS | raw.END_STREAM, 1),
        opened + raw.frame(raw.RESET, bytes(4), 0, 1),
    ]
