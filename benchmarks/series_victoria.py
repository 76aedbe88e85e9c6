"""Debian's VictoriaMetrics on loopback, with its cache of answers off, and the way to backfill it."""

import json
import os
import re
import subprocess
import tempfile
from collections.abc import Collection, Iterator
from http.client import HTTPConnection
from itertools import islice
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlencode

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks import series_wire as wire
from benchmarks.series_cpu import cpu_clock, wait_until_quiet
from benchmarks.series_data import Fleet, Readings
from pbtwist.core.rows import byte_offsets
from testbed import jvm
from testbed.collector import free_port, http, wait_for

_FLAGS = (
    *("-search.disableCache", "-retentionPeriod=100y", "-loggerLevel=WARN"),
    *("-search.maxUniqueTimeseries=2000000", "-search.maxQueryDuration=2m"),
)


def program() -> Path:
    """Return the server's file. The first call fetches Debian's package and unpacks it, without installing it."""
    target = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pbtwist" / "victoria-metrics"
    if not target.exists():
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            try:
                subprocess.run(["apt-get", "download", "victoria-metrics"], cwd=folder, check=True, capture_output=True)
            except (OSError, subprocess.CalledProcessError):
                raise SystemExit(f"`apt-get download victoria-metrics` failed; put that program at {target}") from None
            subprocess.run(["dpkg", "-x", *Path(folder).glob("*.deb"), folder], check=True)
            Path(folder, "usr/bin/victoria-metrics").rename(target)
    return target


class Victoria:
    """It starts on entering a `with`, and stops cleanly on leaving, so that its folder can be used again."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._port = free_port()

    def __enter__(self) -> Self:
        self._folder.mkdir(parents=True, exist_ok=True)
        flags = [f"-httpListenAddr=127.0.0.1:{self._port}", f"-storageDataPath={self._folder}", *_FLAGS]
        with (self._folder / "server.log").open("ab") as log:
            self._process = subprocess.Popen([program(), *flags], stdout=log, stderr=log)
        try:
            self.cpu = cpu_clock(self._process.pid)
            wait_for(lambda: jvm.listening(self._port), f"VictoriaMetrics, whose log is in {self._folder}")
        except BaseException:
            self._process.kill()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._process.terminate()
        self._process.wait(120)

    def backfill(self, fleet: Fleet, at_once: int, columns: Collection[str] = ()) -> None:
        """Import all the columns, or the named ones, and wait until that has stopped costing anything.

        JSON lines are its cheapest import that others can write, as the native format is only for its own exports. Each
        line has one series' values from `at_once` readings of the fleet.
        """
        readings, samples = fleet.readings(), 0
        while some := list(islice(readings, at_once)):
            values = {name: np.concatenate([each.values[name] for each in some]) for name in columns or some[0].values}
            times, sent = (np.concatenate([each[part] for each in some]) for part in range(2))
            samples += int(sent.sum()) * sum(each.shape[2] for each in values.values())
            self._import(_lines(fleet, Readings(times, sent, values)))
        wait_for(lambda: self._metric("vm_rows_added_to_storage_total") == samples, f"{samples} samples", 300, 0.5)
        self._get("/internal/force_flush")
        wait_until_quiet(self.cpu)

    def merge(self) -> None:
        self._get("/internal/force_merge")
        wait_until_quiet(self.cpu)
        wait_for(lambda: not self._metric("vm_active_force_merges"), "the merge", 900, 0.5)

    def disk_bytes(self) -> int:
        """Return the size of its samples and its index, without its caches."""
        files = (file for part in ("data", "indexdb") for file in (self._folder / part).rglob("*"))
        return sum(file.stat().st_size for file in files if file.is_file())

    def ask(self, endpoint: str, **parameters: object) -> list[dict[str, Any]]:
        return json.loads(self._get(f"/api/v1/{endpoint}?{urlencode(parameters)}&nocache=1"))["data"]["result"]

    def _import(self, body: Iterator[memoryview]) -> None:
        connection = HTTPConnection("127.0.0.1", self._port, timeout=600)
        try:
            connection.request("POST", "/api/v1/import", body)
            if (response := connection.getresponse()).status != 204:
                raise RuntimeError(f"VictoriaMetrics refused an import: {response.read().decode()}")
        finally:
            connection.close()

    def _get(self, path: str) -> bytes:
        status, answer = http(f"http://127.0.0.1:{self._port}{path}")
        if status != 200:
            raise RuntimeError(f"VictoriaMetrics answered {status}: {answer.decode()}")
        return answer

    def _metric(self, name: str) -> float:
        (value,) = re.findall(rf"^{name} (\S+)$", self._get("/metrics").decode(), re.M)
        return float(value)


def _lines(fleet: Fleet, readings: Readings) -> Iterator[memoryview]:
    labels = {
        column: pa.array([json.dumps(entry)[1:] for entry in fleet.entries(column)], pa.binary())
        for column in readings.values
    }
    for router, name in enumerate(fleet.names):
        sent = readings.sent[:, router]
        times = _listed(readings.times[sent, router][None] // 1000)[0].as_py()
        for column, values in readings.values.items():
            head = f'{{"metric":{{"__name__":"{column}","{fleet.tags[0]}":"{name}",'.encode()
            numbers = _listed(values[sent, router].T)
            lines = wire.join(head, labels[column], b',"values":[', numbers, b'],"timestamps":[' + times + b"]}\n")
            yield memoryview(lines.buffers()[2])[: byte_offsets(lines)[-1]]


def _listed(grid: wire.Numbers) -> pa.Array:
    """Return each row of a grid as text, with commas between its numbers."""
    texts = pa.array(grid.ravel().view(np.uint8) if grid.dtype == bool else grid.ravel()).cast(pa.string())
    rows = pa.ListArray.from_arrays(np.arange(len(grid) + 1, dtype=np.int32) * grid.shape[1], texts)
    return pc.binary_join(rows, ",").cast(pa.binary())
