"""A real collector whose senders each have another kind of trouble."""

import signal
import time
from contextlib import contextmanager

from testbed.collector import Collector, free_port, wait_for
from testbed.devices import GnmiTarget, gnmi_leaf
from tests.support import proto
from tests.web.support import MARKUP, get, report

JUNOS = """syntax = "proto2";
message TelemetryStream {
  required string system_id = 1; optional string sensor_name = 4; optional uint32 sequence_number = 5;
}"""
FULL, READING = "full-token", "reading-token"
HEALTHY, FLOODING, GARBLING, BARRED, GAPPY, NEWER, SLOW_CLOCK, CUT_SHORT = (f"127.0.0.{n}" for n in range(2, 10))
ODD_TYPE = f"acme.`{MARKUP}`"
BURST = 1000


def status(collector, path="", token=FULL):
    return get(collector, f"/analytics/status{path}", headers={"Authorization": f"Bearer {token}"})


def junos(number, more=b""):
    fields = {"system_id": "mx", "sensor_name": "ports", "sequence_number": number}
    return proto(JUNOS)["TelemetryStream"](**fields).SerializeToString() + more


def unknown_type(name):
    return proto(JUNOS).envelope(name, b"", int(time.time() * 1e6), schema=False)


@contextmanager
def troubled_collector(folder):
    for name, text in (("full", FULL), ("reading", READING), ("junos.proto", JUNOS)):
        (folder / name).write_text(text)
    bare, guarded, small, dead = (free_port() for _ in range(4))
    with GnmiTarget() as target:
        target.first = [gnmi_leaf("system", 1)]
        config = f"""schemas = ["junos.proto"]
            api = {{ token_file = "full", read_token_file = "reading" }}
            listen = [
              {{ udp = {bare}, type = "TelemetryStream" }},
              {{ udp = {guarded}, tcp = {guarded}, allow = ["192.0.2.0/24"] }},
              {{ udp = {small}, receive_buffer = "64KB" }},
            ]
            subscribe = [{{ targets = ["{target.address}", "localhost:{dead}"], paths = ["/system"], tls = false }}]"""
        with Collector(folder, config=config) as collector:
            collector.small_port, collector.target, collector.dead_target = small, target.address, f"localhost:{dead}"
            now = int(time.time())
            collector.send_tcp(b"\xff not protobuf", unknown_type(ODD_TYPE), source=GARBLING)
            collector.settle(3)
            collector.send_tcp(*[unknown_type("acme.Stats")] * 150, report(now), source=FLOODING)
            collector.send_tcp(*(report(now - back) for back in (20, 10, 0)), source=HEALTHY)
            collector.send_tcp(report(now - 3 * 3600 - 30), source=SLOW_CLOCK)
            collector.send_udp(*(junos(n) for n in range(30) if n % 5 != 2), port=bare, source=GAPPY)
            collector.send_udp(junos(0, b"\x48\1\x50\1"), port=bare, source=NEWER)
            collector.send_udp(*[report(now)] * 12, port=guarded, source=BARRED)
            collector.connect(guarded, BARRED).close()
            with collector.connect(source=CUT_SHORT) as sock:
                sock.sendall(b"\0\0\0\x09cut")
            collector.process.send_signal(signal.SIGSTOP)
            collector.send_udp(*[report(now)] * BURST, port=small)
            collector.process.send_signal(signal.SIGCONT)
            collector.drops = int(wait_for(lambda: collector.metric("pbtwist_udp_kernel_drops_total"), "drops"))
            collector.settle(3 + 151 + 3 + 1 + 24 + 1 + BURST - collector.drops)
            wait_for(lambda: len(status(collector)["losses"]) == 8, lambda: str(status(collector)))
            yield collector
            assert "Traceback" not in collector.log
