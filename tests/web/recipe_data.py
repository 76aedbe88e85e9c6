"""Lifelike messages for docs/recipes.md, and each recipe's answer, worked out from them in plain Python."""

import math
import random
from collections import defaultdict
from copy import deepcopy
from datetime import UTC, datetime
from itertools import pairwise

from pbtwist.cli.demo import SimulatedRouter
from pbtwist.sending.events import perf3gpp
from pbtwist.wire.protofiles import OWN_PROTOS, load_pool, message_class
from tests.support import proto

HOUR, DAY = 3600, 86400
PATIENCE = 180
"""No message is so near the start of a recipe's range that it would leave that in this many seconds."""
JUNOS = """syntax = "proto2";
import "google/protobuf/descriptor.proto";
message Marks { optional bool is_key = 1; }
extend google.protobuf.FieldOptions { optional Marks telemetry_options = 1024; }
message Traffic { optional uint64 if_octets = 2; }
message Port {
  required string if_name = 1 [(telemetry_options).is_key = true]; optional string parent_ae_name = 4;
  optional Traffic ingress_stats = 7; optional Traffic egress_stats = 8; optional uint32 ifHighSpeed = 15; }
message Ports { repeated Port interface_stats = 1; }
message Sensors { optional Ports jnpr_interface_ext = 3; }
message Vendors { optional Sensors juniperNetworks = 2636; }
message TelemetryStream {
  required string system_id = 1 [(telemetry_options).is_key = true];
  optional uint32 component_id = 2 [(telemetry_options).is_key = true]; optional Vendors enterprise = 101; }
"""


def moment(seconds):
    return datetime.fromtimestamp(seconds, UTC)


def percentile(values, rank):
    return sorted(values)[math.ceil(len(values) * rank / 100) - 1]


def grouped(pairs):
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups.items()


class World:
    """`messages` has each message with its time in seconds, and `answers` the rows for each recipe's heading."""

    def __init__(self, now, request_schema):
        self.now, self.rng = now, random.Random(5)
        self.messages, self.events, self.answers = [], [], {}
        self._routers()
        self._junos()
        self._requests(proto(request_schema)["Request"])
        self._cells()

    def _times(self, *agos):
        edges = (300, HOUR, DAY, 7 * DAY, 14 * DAY)
        return sorted(self.now - ago for ago in agos if not any(-5 < edge - ago < PATIENCE for edge in edges))

    def _routers(self):
        kind, readings = message_class(load_pool([OWN_PROTOS / "demo.proto"]), "demo.Router"), defaultdict(list)
        for number in range(3):
            sent = []
            router = SimulatedRouter(kind, number, lambda report, _, sent=sent: sent.append(deepcopy(report)))
            times = self._times(*range(number * 7, 2 * HOUR, 97), *range(3 * HOUR + number, 15 * DAY, 11 * HOUR))
            for before, time in pairwise(times):
                router.send(time, min(time - before, 600))
                self.messages.append((sent[-1], time))
                for port in sent[-1].ports:
                    readings[sent[-1].name, port.port].append((time, port))

        def steps(key, field, since, until=0):
            return [
                (end, end - start, getattr(new, field) - getattr(old, field))
                for (start, old), (end, new) in pairwise(readings[key])
                if until <= self.now - end <= since
            ]

        def increase(*arguments):
            return sum(rise for _, _, rise in steps(*arguments))

        def rate(own):
            return sum(rise for _, _, rise in own) / sum(length for _, length, _ in own)

        def each_port(values):
            return [(*key, *values(key)) for key in readings]

        def buckets(key):
            return grouped((step[0] // 300 * 300, step) for step in steps(key, "in_octets", 30 * DAY))

        def fullness(key):
            return [rate(steps(key, "in_octets", 300)) * 800 / (readings[key][-1][1].speed_mbps * 1e6)]

        def flaps(key):
            recent = [each for each in readings[key] if each[0] > self.now - DAY]
            times = [time for (_, old), (time, new) in pairwise(recent) if old.state != new.state]
            return len(times), times and moment(times[-1])

        def weeks(key):
            this, last = increase(key, "in_octets", 7 * DAY), increase(key, "in_octets", 14 * DAY, 7 * DAY)
            return this, last, this / last

        customers = {("ams-edge1", "xe-0/0/0"): "007"}
        customers |= dict.fromkeys([("ams-edge1", "xe-0/0/1"), ("fra-edge1", "xe-0/0/2")], "Acme, Inc.")
        by_customer = grouped((customers.get(key), increase(key, "in_octets", DAY)) for key in readings)
        self.answers |= {
            "The fullest ports": sorted(each_port(fullness), key=lambda row: -row[2])[:10],
            "Errors per packet": each_port(
                lambda key: [increase(key, "in_errors", HOUR) / increase(key, "in_packets", HOUR)]
            ),
            "In plus out": each_port(
                lambda key: [8 * sum(rate(steps(key, f"{way}_octets", 300)) for way in ("in", "out"))]
            ),
            "The latest state of every port": each_port(lambda key: [["DOWN", "UP"][readings[key][-1][1].state]]),
            "Ports that flapped": [row for row in each_port(flaps) if row[2]],
            "The 95th percentile of 5-minute rates": each_port(
                lambda key: [8 * percentile([rate(own) for _, own in buckets(key)], 95)]
            ),
            "This week against last": each_port(weeks),
            "Traffic by customer": [(customer, sum(own)) for customer, own in by_customer],
            "Any answer as a DataFrame": [
                (moment(start), *key, rate(own), sum(rise for _, _, rise in own))
                for key in readings
                for start, own in buckets(key)
            ],
        }

    def _junos(self):
        """Each line card reports its own ports. One port was slower an hour ago, and one has joined a bundle."""
        rows = []
        for router, card in ((f"mx{n // 2}", n % 2) for n in range(4)):
            ports = {f"xe-{card}/0/{n}": (self.rng.choice([1000, 10000]), self.rng.randrange(10**8)) for n in range(4)}
            rows += [(router, name, rate * 800 / (speed * 1e6)) for name, (speed, rate) in ports.items()]
            for time in self._times(HOUR + 60, 400, *range(card, 100, 30)):
                stats = [
                    {"if_name": name, "ifHighSpeed": speed if time > self.now - HOUR else 100}
                    | {"ingress_stats": {"if_octets": rate * time}, "egress_stats": {"if_octets": time}}
                    | ({"parent_ae_name": "ae0"} if time > self.now - 50 and name.endswith("0") else {})
                    for name, (speed, rate) in ports.items()
                ]
                sensors = {"juniperNetworks": {"jnpr_interface_ext": {"interface_stats": stats}}}
                report = proto(JUNOS)["TelemetryStream"](system_id=router, component_id=card, enterprise=sensors)
                self.messages.append((report, time))
        self.answers["The fullest ports of Junos routers"] = sorted(rows, key=lambda row: -row[2])[:10]

    def _requests(self, kind):
        """Several requests share each second, so only `Message` tells whose labels and spans are whose."""
        rng, recent = self.rng, []
        for time in self._times(*(rng.choice([rng.randrange(150), 2 * HOUR]) for _ in range(500))):
            labels = {"region": rng.choice(["eu", "us"]), "tier": "eu"} if rng.random() < 0.9 else {}
            spans = [
                {"name": name, "millis": rng.random(), "started": {"seconds": time, "nanos": rng.randrange(10**9)}}
                for name in rng.sample(["auth", "db", "render"], rng.randint(0, 3))
            ]
            status, millis = rng.choice([200] * 6 + [404, 500, 503]), rng.lognormvariate(3, 1)
            request = kind(
                endpoint=rng.choice(["/cart", "/pay"]), status=status, millis=millis, labels=labels, spans=spans
            )
            self.messages.append((request, time))
            recent += [(time, request)] * (time > self.now - HOUR)

        def spans_of(request):
            ordered = sorted(request.spans, key=lambda span: span.started.nanos)
            return [{"name": span.name, "millis": span.millis} for span in ordered] or None

        by_minute = grouped(((time // 60 * 60 * 10**6, each.endpoint), each.millis) for time, each in recent)
        errors = grouped((each.endpoint, each.status >= 500) for _, each in recent)
        in_europe = grouped((each.endpoint, each.millis) for _, each in recent if each.labels.get("region") == "eu")
        slowest = sorted(recent, key=lambda each: -each[1].millis)[:10]
        self.answers |= {
            "Latency by endpoint and minute": [
                (*key, *(percentile(own, n) for n in (50, 95, 99))) for key, own in by_minute
            ],
            "The error ratio": [(endpoint, sum(own) / len(own)) for endpoint, own in errors],
            "Latency where a label has some value": [(endpoint, percentile(own, 95)) for endpoint, own in in_europe],
            "The slowest requests, with their spans": [
                (moment(time), each.endpoint, each.millis, spans_of(each)) for time, each in slowest
            ],
        }

    def _cells(self):
        """Base stations report each five minutes, with a real beside their integers. One cell is idle."""
        counts = []
        for station in ("gnb1", "gnb2"):
            for end in range(self.now // 300 * 300 - HOUR, self.now, 300):
                results = {}
                for cell in ("NRCell=1", "NRCell=2"):
                    tried = 0 if (station, cell) == ("gnb2", "NRCell=2") else self.rng.randrange(50, 100)
                    done = tried and tried - self.rng.randrange(10)
                    results[cell] = {"RRC.ConnEstabAtt": tried, "RRC.ConnEstabSucc": done, "RRU.PrbTotDl": 12.5}
                    counts.append(((moment((end - 300) // 900 * 900), station, cell), (done, tried)))
                self.events.append(perf3gpp(station, results, period=300, lastEpochMicrosec=end * 10**6))
        sums = ((key, *map(sum, zip(*own, strict=True))) for key, own in grouped(counts))
        self.answers["A success ratio for each cell and quarter of an hour"] = [
            (*key, done / tried if tried else None) for key, done, tried in sums
        ]
