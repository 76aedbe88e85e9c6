"""Fills collectors and VictoriaMetrics with a fleet's readings, or reuses the folder of an earlier run."""

import json
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from benchmarks import series_wire as wire
from benchmarks.series_cpu import CpuClock, family_clock, wait_until_quiet
from benchmarks.series_data import Fleet
from benchmarks.series_victoria import Victoria
from pbtwist.wire.protofiles import compile_protos
from testbed.collector import Collector, wait_for

_ADDRESSES = 100
"""Routers send from addresses of their own, and beyond this many they share them."""

_BACKFILL = 6
"""VictoriaMetrics is backfilled with this many of a fleet's `Readings` at once, since long lines cost it less."""

_COMPACTOR_REST = 6
"""Compaction has looked for work again within this many seconds."""


class Load(NamedTuple):
    """It says what filling a server cost."""

    seconds: float  # This is the CPU time until the server went quiet by itself.
    tidying_seconds: float  # This is the CPU time of `pbtwist compact`, or of a forced merge.
    disk_bytes: int
    rows: int = 0  # Only collectors count rows, memory and the time that they spend on compaction.
    peak_memory: int = 0
    compaction_seconds: float = 0


def _once(folder: Path, fleet: Fleet, fill: Callable[[], Load]) -> Load:
    """Fill the folder, unless it records that it has this very fleet already."""
    record = folder / "loaded.json"
    if record.exists() and (found := json.loads(record.read_text()))["fleet"] == repr(fleet):
        return Load(*found["load"])
    if folder.exists():
        shutil.rmtree(folder)
    load = fill()
    record.write_text(json.dumps({"fleet": repr(fleet), "load": load}))
    return load


@contextmanager
def victoria_with(
    folder: Path, fleet: Fleet, whole: bool = True, merged: bool = True
) -> Iterator[tuple[Victoria, Load]]:
    """Unless it is `whole`, it has only the column that is asked about. Unless it is `merged`, it is fed in order."""

    def fill() -> Load:
        with Victoria(folder) as server:
            began = server.cpu()
            server.backfill(fleet, _BACKFILL if merged else 1, () if whole else [fleet.column])
            filled = server.cpu()
            if merged:
                server.merge()
            tidied = server.cpu()
        return Load(filled - began, tidied - filled, server.disk_bytes())

    load = _once(folder, fleet, fill)
    with Victoria(folder) as server:
        wait_until_quiet(server.cpu)
        yield server, load


@contextmanager
def collector_with(
    folder: Path, fleet: Fleet, *flags: str, compacted: bool = True, held: bool = False
) -> Iterator[tuple[Collector, Load]]:
    """Unless it is `compacted`, it has had only compaction in the background. If that is `held`, it has had none."""

    @contextmanager
    def running() -> Iterator[Collector]:
        with Collector(folder, *flags) as collector:
            wait_for(lambda: collector.metric("pbtwist_store_up"), "the store", 120)
            if held:
                collector.hold_compaction()
            yield collector
            if held and collector.metric("pbtwist_compaction_rows_total"):
                raise RuntimeError("compaction ran although it was held")
            collector.stop()

    def fill() -> Load:
        with running() as collector:
            cpu = clock_of(collector)
            began = cpu()
            rows = _send(collector, fleet)
            if not (compacted or held):
                _wait_for_compaction(collector)
            wait_until_quiet(cpu)
            filled = cpu()
            if compacted:
                subprocess.run([collector.bin / "pbtwist", "compact", "--api", collector.api], check=True, stdout=2)
            tidied, memory = cpu(), collector.peak_memory()
            compacting = collector.metric("pbtwist_compaction_seconds_total")
        return Load(filled - began, tidied - filled, _disk_bytes(collector), rows, memory, compacting)

    load = _once(folder, fleet, fill)
    with running() as collector:
        wait_until_quiet(clock_of(collector))
        yield collector, load


def clock_of(collector: Collector) -> CpuClock:
    return family_clock(collector.process.pid)


def _wait_for_compaction(collector: Collector) -> None:
    def idle() -> bool:
        before = collector.metric("pbtwist_compaction_rows_total")
        time.sleep(_COMPACTOR_REST)
        backlog = collector.metric("pbtwist_compaction_backlog_rows")
        return not backlog and collector.metric("pbtwist_compaction_rows_total") == before

    wait_for(idle, "compaction to catch up", 1800, 0)


def _disk_bytes(collector: Collector) -> int:
    """Return the size of the data folder without the journal, which is empty, and the reserves for a full disk."""
    parts = [part for part in collector.data_dir.iterdir() if part.stem != "journal" and part.suffix != ".reserve"]
    return sum(file.stat().st_size for part in parts for file in (part, *part.rglob("*")) if file.is_file())


def _send(collector: Collector, fleet: Fleet) -> int:
    """Send every report in order of time, wait until all are stored, and return how many rows the fleet's table has."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "fleet.proto").write_text(fleet.proto)
        schema = wire.delimited(2, pa.array([compile_protos([Path(folder, "fleet.proto")]).SerializeToString()]))
    count = 0
    with ExitStack() as stack:
        addresses = [f"127.0.1.{number + 1}" for number in range(min(fleet.routers, _ADDRESSES))]
        sockets = [stack.enter_context(collector.connect(source=address)) for address in addresses]
        introduced: set[int] = set()
        for readings in fleet.readings():
            times = readings.times.ravel()
            envelopes = wire.join(wire.scalar(1, times), b"\x1a\x06Router", wire.delimited(4, fleet.messages(readings)))
            order = [place for place in np.argsort(times).tolist() if readings.sent.flat[place]]
            frames = wire.len32(envelopes).to_pylist()
            _wait_for_metric(collector, "pbtwist_messages_received_total", count, 0.2)  # No router may run far ahead.
            for place in order:
                if (sender := place % fleet.routers % _ADDRESSES) not in introduced:
                    introduced.add(sender)
                    frames[place] = wire.len32(wire.join(envelopes[place : place + 1], schema))[0].as_py()
                sockets[sender].sendall(frames[place])
            count += len(order)
    _wait_for_metric(collector, "pbtwist_sink_delivered_total", count, 1)
    return count * len(fleet.entries(fleet.column))


def _wait_for_metric(collector: Collector, name: str, least: int, every: float) -> None:
    """A scrape costs the collector too, so this first leaves it the time to close a batch, and then asks seldom."""
    time.sleep(0.06)

    def reached() -> bool:
        if collector.metric(name) >= least:
            return True
        if collector.metric("pbtwist_sink_rejected_total"):
            raise RuntimeError(f"the collector rejected messages:\n{collector.log}")
        return False

    wait_for(reached, lambda: f"{name} to reach {least}:\n{collector.log}", 1800, every)
