"""What the page is tried on: four routers that report 15 s apart in three formats, and awkward values."""

import math
import time
from contextlib import contextmanager
from datetime import UTC, datetime

from testbed.collector import Collector, free_port
from testbed.vendor_messages import cisco, gnmi, kv_row
from tests.support import proto
from tests.web.support import MARKUP
from tests.web.test_junos import SENSOR

ROUTERS = [f"ams-equinix-am7-core-router-{n}-re0.backbone.example.net:192.0.2.{n}" for n in range(1, 5)]
PORTS = [f"xe-0/0/{n}" for n in range(13)]
HOURS = 3
INGRESS = "TelemetryStream.enterprise.juniperNetworks.jnpr_interface_ext.interface_stats.ingress_stats"
QUEUES = INGRESS.replace("ingress_stats", "egress_queue_info")
CISCO_PATH = "Cisco-IOS-XR-infra-statsd-oper:infra-statistics/interfaces/interface/latest/generic-counters"
CLOCKS_GO_BACK = int(datetime(2025, 10, 26, 1, tzinfo=UTC).timestamp())  # In Amsterdam, 03:00 becomes 02:00.
LONG_TEXT = "".join(f"{n:03}." for n in range(75))

ODD = """syntax = "proto3";
import "google/protobuf/duration.proto";
message Note { optional string text = 1; repeated string words = 2; repeated uint32 bins = 3; uint32 n = 4; }
message Wide { string name = 1; uint64 most = 2; uint64 odd = 3; sint64 least = 4; double huge = 5;
  google.protobuf.Duration up = 6; }
message Shelf { string label = 1; Fan fan = 2; }
message Fan { uint32 rpm = 1; }
message Link { string name = 1; string state = 2; uint64 in_octets = 3; uint64 out_octets = 4; uint32 speed_mbps = 5; }
message Night { string name = 1; uint32 minute = 2; }
message Worker { string name = 1; uint32 pid = 2; uint64 served = 3; }
"""
NOTES = [
    {"text": LONG_TEXT},
    {"text": "", "words": ["a, b", "c"]},
    {"words": ["a", "b", "c"], "bins": range(200)},
    {"text": "ams1  "},
    {"text": MARKUP},
    {"text": 'say "x" OR text=y'},
]
LINKS = {"ams1": 1000, "ams2": 2000, "fra1": 4000, MARKUP: 8000}  # Each takes in so many bytes a second.


def octets(router, port, seconds):
    """A port's inbound counter. Its traffic swells and ebbs by a fifth each day. Outbound is twice as much."""
    rate, turn = 10**6 * (1 + port + 13 * router), math.tau / 86400
    return round(rate * (seconds + 0.2 * math.sin(seconds * turn + port) / turn))


def true_bits(routers, ports, start, end):
    return 8 * sum(octets(r, p, end) - octets(r, p, start) for r in routers for p in ports) / (end - start)


def junos(router, seconds):
    ports = [
        {
            "if_name": name,
            "ingress_stats": {"if_octets": (count := octets(router, port, seconds)), "if_pkts": count // 700},
            "egress_stats": {"if_octets": 2 * count, "if_pkts": count // 350},
            "egress_queue_info": [{"queue_number": 3, "tail_drop_packets": seconds * (1 + port)}],
        }
        for port, name in enumerate(PORTS)
    ]
    sensors = {"juniperNetworks": {"jnpr_interface_ext": {"interface_stats": ports}}}
    return proto(SENSOR).envelope(
        "TelemetryStream", {"system_id": ROUTERS[router], "enterprise": sensors}, seconds * 10**6
    )


def as_cisco(router, seconds):
    rows = (kv_row({"interface-name": PORTS[p]}, {"bytes-received": octets(router, p, seconds)}) for p in (0, 1))
    return cisco(CISCO_PATH, *rows, time=seconds * 1000, node=ROUTERS[router])


def as_gnmi(router, seconds):
    leaves = {f"interface[name={PORTS[p]}]/state/counters/in-octets": octets(router, p, seconds) for p in (0, 1)}
    return gnmi("interfaces", leaves, time=seconds * 10**9, target=ROUTERS[router])


def odd(kind, fields, seconds):
    return proto(ODD).envelope(kind, fields, seconds * 10**6)


def links(seconds):
    """The link fra1 is down."""
    for name, rate in LINKS.items():
        counts = {"in_octets": seconds * rate, "out_octets": seconds * rate * 3, "speed_mbps": 1}
        yield odd("Link", {"name": name, "state": "DOWN" if name == "fra1" else "UP", **counts}, seconds)


def others(now):
    yield from (odd("Note", note | {"n": n}, now - n) for n, note in enumerate(NOTES))
    yield from (odd("Wide", {"name": "w", "huge": 1e300, "up": {"seconds": 90}}, now - back) for back in (30, 60))
    yield odd("Shelf", {"label": "top", "fan": {"rpm": 900}}, now)
    yield from (each for back in range(0, 400, 10) for each in links(now - back))
    yield from (odd("Night", {"name": "n", "minute": 120 + n}, CLOCKS_GO_BACK + 60 * n) for n in range(-120, 120, 2))
    for n in range(1, 21):
        yield odd("Worker", {"name": MARKUP, "pid": 1 + n % 2, "served": 10**6 * (n % 2) + n}, now - 60 + n)


@contextmanager
def network(folder):
    """Yield a collector with all of this. Its `now` is the time of the newest report."""
    ports = {as_cisco: free_port(), as_gnmi: free_port()}
    listeners = zip(("cisco", "gnmi"), ports.values(), strict=True)
    config = "".join(f'[[listen]]\nformat = "{name}"\nframing = "len32"\ntcp = {port}\n' for name, port in listeners)
    with Collector(folder, config=config) as collector:
        collector.now = now = int(time.time())
        for router in range(len(ROUTERS)):
            moments = range(now - 15 * router - HOURS * 3600, now + 1, 60)
            for write, port in (ports | {junos: None}).items():
                collector.send_tcp(
                    *(write(router, each) for each in moments), port=port, source=f"127.0.0.{router + 1}"
                )
        warm = {"instant": {"decimal_val": {"digits": 355, "precision": 1}}}
        collector.send_tcp(gnmi("temperature", warm, time=now * 10**9, target="lab-leaf9"), port=ports[as_gnmi])
        collector.send_tcp(*(rest := list(others(now))))
        collector.settle(3 * len(ROUTERS) * (HOURS * 60 + 1) + 1 + len(rest))
        yield collector
