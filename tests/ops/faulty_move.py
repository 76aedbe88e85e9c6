"""Run `pbtwist move` in small writes. A fault, as in "2:SIGKILL", strikes half-way through that write's segments."""

import signal
import sys

from pbtwist.cli import main
from pbtwist.ops.moving import parts
from pbtwist.stores.cassandra.writing import SegmentWriter

parts.WRITE_ROWS = 1000
faults, writes, steps = dict(each.split(":") for each in sys.argv[1].split(",") if each), 0, SegmentWriter.steps


def faulty(self, rows):
    global writes
    fault = faults.get(str(writes := writes + 1))
    for number, requests in enumerate(steps(self, rows)):
        if fault and number == 1:
            yield requests[: len(requests) // 2 + 1]
            if fault == "forget":
                return
            if fault.startswith("SIG"):
                signal.raise_signal(signal.Signals[fault])
            raise TimeoutError if fault == "time-out" else ValueError("a guardrail")
        yield requests


SegmentWriter.steps = faulty
main(["move", *sys.argv[2:]])
