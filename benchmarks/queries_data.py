"""Port counters for the query benchmark: 50 routers of 48 ports, each reporting every 10 s."""

import tempfile
from pathlib import Path

import numpy as np

from pbtwist.wire.envelope import Envelope
from pbtwist.wire.protofiles import build_pool, compile_protos, message_class
from testbed.collector import Collector, len32

ROUTERS, PORTS = 50, 48
ROUND_ROWS = ROUTERS * PORTS
STEP = 10_000_000
FIRST = 1_700_000_000_000_000
TABLE = "Report.Report.ports"

_SOURCE = """syntax = "proto2";
message Port { optional string name = 1; optional fixed64 octets = 2; optional uint32 speed = 3; }
message Report { optional string router = 1; optional string site = 2; repeated Port ports = 3; }"""
_MARK = 0x1122334455667788


class Fleet:
    """Counters are fixed-width on the wire, so that NumPy can write them into ready-made messages."""

    def __init__(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "report.proto").write_text(_SOURCE)
            files = compile_protos([Path(folder, "report.proto")])
        self._files = files.SerializeToString()
        report = message_class(build_pool(files.file), "Report")
        ports = [{"name": f"xe-{n // 12}/0/{n % 12}", "octets": _MARK, "speed": 10_000} for n in range(PORTS)]
        messages = [
            report(router=f"edge-router-{n:02}.example.net", site=f"site-{n % 7}", ports=ports).SerializeToString()
            for n in range(ROUTERS)
        ]
        self._messages = np.array([list(message) for message in messages], np.uint8)
        starts = [at for at in range(len(messages[0])) if messages[0].startswith(_MARK.to_bytes(8, "little"), at)]
        self._counter_bytes = np.add.outer(starts, np.arange(8)).ravel()
        self._random = np.random.default_rng(1)
        self._loads = self._random.integers(10**6, 10**10, (ROUTERS, PORTS), np.uint64)
        self._octets = np.zeros((ROUTERS, PORTS), "<u8")
        self.rounds = 0

    def next_round(self) -> bytes:
        self._octets += self._random.integers(0, self._loads, dtype=np.uint64)
        self._messages[:, self._counter_bytes] = self._octets.view(np.uint8)
        moment, files = FIRST + self.rounds * STEP, None if self.rounds else self._files
        self.rounds += 1
        return len32(
            Envelope(
                timestamp=moment, proto_files=files, type_name=b"Report", message_data=data.tobytes()
            ).SerializeToString()
            for data in self._messages
        )

    def fill(self, collector: Collector, rows: int) -> None:
        rounds = -(-rows // ROUND_ROWS)
        done = int(collector.metric("pbtwist_sink_delivered_total", sink="store"))
        with collector.connect() as connection:
            for _ in range(rounds):
                connection.sendall(self.next_round())
        collector.settle(done + rounds * ROUTERS, timeout=1800)
