"""What `make.py` sends, and what should come of each message, worked out without the collector's decoder."""

import random
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

from google.protobuf import descriptor_pool, json_format, message_factory
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from pbtwist import ves
from testbed.collector import len32
from tests.released.support import HERE, text

START = 1_715_941_800_000_000  # 2024-05-17 10:30 UTC
PERIOD = 120_000_000
ROUTERS = {"ams-edge1": "127.0.0.11", "ams-edge2": "127.0.0.12", "osl-edge1": "127.0.0.13"}
HOST, OTHER_HOST, LAB, RADIO = "127.0.0.21", "127.0.0.22", "127.0.0.31", "127.0.0.41"

EXTREMES = [
    {"text": "", "signed": -(2**63), "unsigned": 0, "real": "-Infinity", "single": -0.5, "flag": False, "blob": ""},
    {"text": "Zürich 東京 🛰", "signed": 2**63 - 1, "unsigned": 2**64 - 1, "real": 1.7976931348623157e308},
    {"text": "'\"\\\n\0;--", "unsigned": 2**53 + 1, "real": 5e-324, "flag": True, "blob": text(bytes(range(256)))},
    {"text": "long " * 60, "real": "NaN", "single": "Infinity", "levels": {"": -1, "high": 2**63 - 1}},
    {"real": -0.0, "counts": [2**64 - 1, 0, 0], "reals": [0.1, "NaN"], "words": ["b", "", "a"]},
    {"since": "1969-12-31T23:59:59.999999999Z", "uptime": "-86400.000000001s"},
    {},
]


@dataclass
class Sent:
    """One frame. A reject's `rows` and `route` say what a retry gives once its cause is gone."""

    port: str  # the attribute of an Installation that holds the port's number
    sender: str
    frame: bytes
    data: bytes  # what a reject or a Kafka record holds
    rows: list = field(default_factory=list)  # a table's name, and a row; a row without `T` gets its time of arrival
    route: str = ""
    reason: str = ""


class Schema:
    def __init__(self, source):
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "sent.proto").write_text(source)
            protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "--include_imports", "-oset", "sent.proto"]
            subprocess.run(protoc, cwd=folder, check=True)
            files = FileDescriptorSet.FromString(Path(folder, "set").read_bytes()).file
        self.pool = descriptor_pool.DescriptorPool()
        for file in files:
            self.pool.Add(file)
        self.files = FileDescriptorSet(file=[file for file in files if file.name == "sent.proto"])

    def encode(self, name, fields):
        message = message_factory.GetMessageClass(self.pool.FindMessageTypeByName(name))()
        return json_format.ParseDict(fields, message).SerializePartialToString()

    def rows(self, name, fields, tags):
        found = flatten(self.pool.FindMessageTypeByName(name), name, fields, tags)
        return [(f"StatTable.{name}.{path}", row) for path, row in found]


def flatten(descriptor, path, fields, tags):
    """Apply the rules of docs/rows.md to a message in its JSON form, as far as these types need them."""
    tags, children = dict(tags), []
    own = {f"{path}.{each.name}": [] for each in descriptor.fields if each.is_repeated and not each.message_type}
    for name, value in fields.items():
        described = descriptor.fields_by_name[name]
        inner, column = described.message_type, f"{path}.{name}"
        if inner and inner.name in ("Timestamp", "Duration"):
            own[column] = value if inner.name == "Timestamp" else float(value.removesuffix("s"))
        elif inner:
            entries = [{"key": key, "value": value[key]} for key in value] if isinstance(value, dict) else value
            children += [(inner, column, entry) for entry in entries]
        elif name == "queue" or (
            isinstance(value, str) and described.type in (described.TYPE_STRING, described.TYPE_ENUM)
        ):
            tags[column] = value
        else:
            own[column] = value
    yield path, tags | own
    for child in children:
        yield from flatten(*child, tags)


DESCRIBED, KNOWN, LATE = (
    Schema((HERE / "protos" / f"{name}.proto").read_text()) for name in ("described", "known", "late")
)
ENVELOPE = Schema((HERE.parent.parent / "protos" / "envelope.proto").read_text())


def stats_schema(declaration):
    return Schema(f'syntax = "proto2"; message Stats {{ optional string name = 1; optional {declaration} = 2; }}')


PROGRAMS = {
    "web": (HOST, 1, stats_schema("uint32 errors"), "errors"),
    "cache": (HOST, 2**64 - 1, stats_schema("uint32 requests"), "requests"),
    "proxy": (OTHER_HOST, None, stats_schema("double errors"), "errors"),
    "mail": (HOST, 3, stats_schema("sint32 queued"), "queued"),
}
"""Each has its own version of `Stats`, so a message that is read with another program's schema gives a wrong row."""


def envelope(sender, schema, name, fields, time, described=True, schema_id=None, reason=""):
    outer = {"timestamp": time, "type_name": name, "message_data": text(schema.encode(name, fields))}
    if schema_id:
        outer["schema_id"] = schema_id
    cls = message_factory.GetMessageClass(ENVELOPE.pool.FindMessageTypeByName("SelfDescribingMessage"))
    message = json_format.ParseDict(outer, cls())
    if described:
        message.proto_files.ParseFromString(schema.files.SerializeToString())
    data = message.SerializeToString()
    rows = schema.rows(name, fields, {"Source": sender} | ({"T": time} if time else {}))
    return Sent("port", sender, len32([data]), data, rows if reason in ("", "unknown_type") else [], reason=reason)


class Traffic:
    """Each method makes the next messages of one kind. Counters only rise, and no two messages are equal."""

    def __init__(self):
        self._random = random.Random(0)
        self._counters = {}
        self._reports = 0
        self._others = 0

    def _time(self):
        self._others += 1
        return START + self._reports * PERIOD + self._others

    def _count(self, series, step):
        start = self._counters.get(series) or self._random.randrange(1000 * step)
        self._counters[series] = start + self._random.randrange(step // 2, step)
        return self._counters[series]

    def routers(self, reports, described=True):
        sent = []
        for _ in range(reports):
            self._reports += 1
            for name, sender in ROUTERS.items():
                ports = [
                    {
                        "port": f"xe-0/0/{port}",
                        "state": "UP",
                        "in_octets": self._count((name, port), 10**11),
                        "queues": [{"queue": n, "drops": self._count((name, port, n), 20)} for n in range(4)],
                    }
                    for port in range(4)
                ]
                fields = {
                    "name": name,
                    "site": name[:3],
                    "cpu_percent": self._random.randrange(400) / 4,
                    "ports": ports,
                }
                sent.append(
                    envelope(sender, DESCRIBED, "lab.Router", fields, START + self._reports * PERIOD, described)
                )
        return sent

    def extremes(self):
        """The first has no time, and the next two are at the ends of the calendar."""
        times = [0, 1, 253_402_300_799_000_000, *(self._time() for _ in EXTREMES[3:])]
        return [envelope(LAB, DESCRIBED, "lab.Extremes", *each) for each in zip(EXTREMES, times, strict=True)]

    def capture(self):
        """This message is over 512 KiB. Its bytes repeat too far apart for the journal's LZ4, but not for xz."""
        fields = {"name": "span0", "packets": text(self._random.randbytes(66_000) * 9)}
        return [envelope(LAB, DESCRIBED, "lab.Capture", fields, self._time())]

    def scratch(self):
        return [envelope(LAB, DESCRIBED, "lab.Scratch", {"name": "dropped"}, self._time())]

    def stats(self, *programs, described):
        sent = []
        for program in programs:
            sender, schema_id, schema, column = PROGRAMS[program]
            value = self._random.randrange(1, 1000) + (0.5 if program == "proxy" else 0)
            fields = {"name": program, column: value}
            sent.append(envelope(sender, schema, "Stats", fields, self._time(), described, schema_id))
        return sent

    def probes(self):
        sent = []
        for target in ("192.0.2.1", "2001:db8::1"):
            fields = {"target": target, "sent_at": self._time(), "rtt_ms": self._random.randrange(9999) / 100}
            data = KNOWN.encode("acme.Probe", fields)
            rows = KNOWN.rows("acme.Probe", fields, {"Source": LAB, "T": fields["sent_at"]})
            sent.append(Sent("bare_port", LAB, len32([data]), data, rows))
        return sent

    def late(self):
        fields = {"name": "late", "level": -self._random.randrange(10**12)}
        return [envelope(LAB, LATE, "acme.Late", fields, self._time(), described=False, reason="unknown_type")]

    def malformed(self):
        data = b"\xff" + self._random.randbytes(20)
        return [Sent("port", LAB, len32([data]), data, reason="malformed")]

    def hopeless(self):
        """No retry can mend these."""
        cut = len32([self._random.randbytes(40)])[:30]
        return [
            envelope(LAB, DESCRIBED, "lab.Router", {"site": "ams"}, self._time(), reason="missing_required"),
            Sent("port", OTHER_HOST, cut, cut, reason="truncated"),
            Sent("ves_port", RADIO, ves.frame(b"\xff\xff"), b"\xff\xff", reason="invalid"),
        ]

    def _event(self, event, rows, route, reason=""):
        return [Sent("ves_port", RADIO, ves.frame(event), event.SerializeToString(), rows, route, reason)]

    def _header(self):
        return {"lastEpochMicrosec": self._time(), "eventId": f"event-{self._others}"}

    def perf3gpp(self):
        results = {
            f"NRCellCU={cell}": {
                "RRC.ConnMean": self._random.randrange(200),
                "RRU.PrbTotDl": self._random.randrange(100) + 0.25,
                "DRB.UEThpDl": None if cell == 2 else 2**62 + self._random.randrange(9),
            }
            for cell in (1, 2)
        }
        header = self._header()
        event = ves.perf3gpp("gnb-1", results, group="cells", entity="ManagedElement=1", **header)
        tags = {"sourceName": "gnb-1", "eventName": "perf3gpp", "measuredEntityDn": "ManagedElement=1"}
        rows = []
        for cell, values in results.items():
            for name, value in values.items():
                own = tags | {"measInfoId": "cells", "measObjInstId": cell, "measType": name, "suspectFlag": False}
                own |= {} if value is None else {"value": value}
                row = {f"perf3gpp.{key}": each for key, each in own.items()}
                rows.append(("StatTable.perf3gpp.perf3gpp", row | {"Source": RADIO, "T": header["lastEpochMicrosec"]}))
        return self._event(event, rows, "perf3gpp")

    def heartbeat(self, size=10, reason=""):
        route = "ves-3gpp-heartbeat"
        payload = self._random.randbytes(size)
        event = ves.event("stndDefined", "gnb-1", payload, stndDefinedNamespace=route, **self._header())
        return self._event(event, [], route, reason)

    def power(self):
        return self._typed("power", "acme.Power", {"supply": "A", "watts": self._random.randrange(4000) / 8}, "", "")

    def unrouted_fan(self):
        return self._typed("fan", "acme.Fan", {"tray": "rear", "rpm": self._random.randrange(9000)}, "fan", "routing")

    def _typed(self, domain, name, fields, route, reason):
        header = self._header()
        event = ves.event(domain, "rack-7", KNOWN.encode(name, fields), **header)
        names = {"sourceName": "rack-7", "eventName": domain, "reportingEntityName": "rack-7"}
        tags = {f"{name}.commonEventHeader.{key}": value for key, value in names.items()}
        rows = KNOWN.rows(name, fields, tags | {"Source": RADIO, "T": header["lastEpochMicrosec"]})
        return self._event(event, rows, route, reason)
