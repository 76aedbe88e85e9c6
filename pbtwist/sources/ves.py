"""The port for VES events, which speaks the Wire Transfer Protocol."""

from pbtwist.config.settings import Config
from pbtwist.hv_ves.keystores import java_options
from pbtwist.hv_ves.metrics import HvVesMetrics
from pbtwist.runtime.component import Apply
from pbtwist.runtime.tls import check_certificate, server_options
from pbtwist.sources.connections import PartialFrames
from pbtwist.sources.inlet import Inlet, allow_list
from pbtwist.sources.tcp import TcpSource
from pbtwist.wire.framing import Fault, Framer
from pbtwist.wire.wtp import HEADER, WtpFramer

BATCH_BYTES = 8 << 20
"""Payloads aren't decoded on the way in, so large batches cost the reactor little, and they spread a sync's cost."""


class VesSource(TcpSource):
    _max_payload: int  # It holds for open connections too.

    def __init__(self, inlet: Inlet, partial: PartialFrames, port: int, metrics: HvVesMetrics) -> None:
        config = inlet.context.config
        super().__init__(inlet, partial, config.ves.interface or config.interface, port)
        self._metrics = metrics
        metrics.connections = lambda: (len(self.connections), self.closed)

    def make_framer(self) -> Framer:
        return WtpFramer(lambda: self._max_payload)

    def count(self, size: int, frames: list[bytes], faults: list[Fault]) -> None:
        invalid = [len(fault.data) - HEADER.size for fault in faults if fault.reason == "invalid"]
        self._metrics.received(size, len(frames) + len(invalid), sum(map(len, frames)) + sum(invalid))

    def prepare(self, config: Config) -> Apply:
        ves = config.ves
        tls = java_options(ves.java_stores) if ves.java_stores else server_options(ves.tls) if ves.tls else None

        def apply() -> None:
            self.allows, self.tls, self.idle_timeout = allow_list(config.allowed_at(ves)), tls, ves.idle_timeout
            self._max_payload = int(ves.max_payload)

        return apply

    def check(self) -> str | None:
        ves = self.context.config.ves
        return check_certificate(ves.tls) if ves.tls else "its key stores open" if ves.java_stores else None
