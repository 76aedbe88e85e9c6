"""Exact percentiles of raw values, through the HTTP API, beside DuckDB's own on a table with the same rows.

No summary can answer them, so they show the cost of a query that needs every value. The collector has 256 MB
for a query, while DuckDB holds all the values in memory. Times are CPU time, and the answers must be equal.
"""

import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import duckdb

from benchmarks.figures import Figure, show
from benchmarks.queries_data import ROUND_ROWS, TABLE, Fleet
from benchmarks.series_cpu import cpu_clock, cpu_of
from testbed.collector import Collector

QUESTIONS = {
    "P95 of a counter": ("octets", []),
    "P95 of a counter, for each router": ("octets", ["router"]),
    "P95 of a counter, for each port": ("octets", ["router", "name"]),
    "P95 of a value that repeats, for each router": ("speed", ["router"]),
}


def own_table(collector: Collector) -> duckdb.DuckDBPyConnection:
    """Return a DuckDB whose table `ports` has the collector's rows."""
    rows = collector.folder / "ports.parquet"
    collector.cli("export", TABLE, "-s", "T", "router", "name", "octets", "speed", "-o", rows).check_returncode()
    db = duckdb.connect(collector.folder / "ports.duckdb")
    db.execute("SET enable_progress_bar = false")
    return db.execute("CREATE TABLE ports AS FROM read_parquet(?)", [str(rows)])


def ours(collector: Collector, column: str, keys: list[str]) -> list[tuple[Any, ...]]:
    return [tuple(row.values()) for row in collector.query(TABLE, *keys, f"P95({column})")]


def duckdbs(db: duckdb.DuckDBPyConnection, column: str, keys: list[str]) -> list[tuple[Any, ...]]:
    return db.sql(f"SELECT {', '.join([*keys, f'quantile_disc({column}, 0.95)'])} FROM ports GROUP BY ALL").fetchall()


def measure(quick: bool = False) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder, Collector(Path(folder)) as collector:
        fleet = Fleet()
        fleet.fill(collector, 2_000_000 if quick else 20_000_000)
        collector.cli("compact").check_returncode()
        db = own_table(collector)
        for what, question in QUESTIONS.items():
            ask, ask_duckdb = partial(ours, collector, *question), partial(duckdbs, db, *question)
            if sorted(ask()) != sorted(ask_duckdb()):
                raise RuntimeError(f"the answers differ: {what}")
            own, theirs = cpu_of(ask, cpu_clock(collector.process.pid), 0.1), cpu_of(ask_duckdb, time.process_time, 0.1)
            beside = f"DuckDB's `quantile_disc` {theirs:.2f} CPU-s; {own / theirs:.1f}x its time"
            yield Figure(f"{what}, {fleet.rounds * ROUND_ROWS / 1e6:.0f} M rows", f"{own:.2f} CPU-s", beside)
        yield Figure("peak memory, with ingestion and compaction", f"{collector.peak_memory() / 1e6:.0f} MB")


if __name__ == "__main__":
    show(measure())
