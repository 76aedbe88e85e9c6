"""Lives through the days, and measures the site as it goes."""

import gc
import shutil
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import psutil
import pyarrow as pa
from msgspec.structs import replace

from pbtwist.config.settings import Config, TypeSettings
from pbtwist.core.rows import TableName
from testbed.year.audit import wrong_answers
from testbed.year.fleet import Fleet
from testbed.year.site import Site

START = 1_798_761_600 + 1234
DAY = 86_400

_MOST_GROWTH = 1.1
_MOST_LOGS_MB = 40
_SLACK = {"disk_mb": 1, "duckdb_mb": 1, "journal_mb": 0.4, "tables": 1, "start_ms": 30, "logs_mb": _MOST_LOGS_MB}
"""DuckDB's file swings between two sizes, and the journal remembers each sender's schema of each new type."""


@dataclass(frozen=True)
class Plan:
    """Events are kept for a third as long as the rest."""

    days: int = 365
    retention: int = 90
    senders: int = 200
    turns_a_day: int = 3
    measure_every: int = 10
    seed: int = 1


class Sample(NamedTuple):
    day: int
    disk_mb: float
    files: int
    rows_mb: float
    duckdb_mb: float
    journal_mb: float
    tables: int
    start_ms: float
    memory_mb: float
    objects: int
    logs_mb: (
        float  # The two write-ahead logs fill and empty in turn, so they have a limit, and are no part of the rest.
    )


def live(plan: Plan, folder: Path) -> Iterator[tuple[Sample, list[str]]]:
    """Give the measurements and the wrong answers of every few days. The collector runs throughout."""
    retention = plan.retention * DAY
    types = {"site.Event": TypeSettings(retention=retention / 3)}
    config = Config(data_dir=folder / "data", retention=retention, types=types)
    config.data_dir.mkdir()
    site = Site(config, START, folder)
    fleet = Fleet(plan.senders, max(plan.days // 12, 2) * plan.turns_a_day, plan.seed)
    starter = ProcessPoolExecutor(1, get_context("spawn"))  # Its memory is not the collector's.
    try:
        for turn in range(1, plan.days * plan.turns_a_day + 1):
            site.go_to(START + turn * DAY / plan.turns_a_day)
            site.receive(fleet.report(site.now))
            if turn % plan.turns_a_day == 0:
                # A turn is one write. Real senders would each make their own, which would have filled a file by now.
                for table in site.store.tables():
                    site.store.flush(table.name)
            if turn % (plan.measure_every * plan.turns_a_day) == 0:
                for table in fleet.tables:
                    fleet.forget(table, site.now - int(retention / (3 if table == "site.Event" else 1) * 1e6))
                wrong = wrong_answers(site, fleet)
                yield _measure(site, config, folder, turn // plan.turns_a_day, starter), wrong
    finally:
        starter.shutdown()
        site.stop()


def thirds(samples: Sequence[Sample], plan: Plan) -> dict[str, tuple[float, float]]:
    """Return the means of the first third of the days after the retention, and of the last third."""
    steady = [each for each in samples if each.day > plan.retention]
    first, last = steady[: len(steady) // 3], steady[-(len(steady) // 3) :]
    return {
        name: (mean(getattr(each, name) for each in first), mean(getattr(each, name) for each in last))
        for name in Sample._fields[1:]
    }


def grown(samples: Sequence[Sample], plan: Plan) -> list[str]:
    return [
        f"{name} has grown from {early:.1f} to {late:.1f}"
        for name, (early, late) in thirds(samples, plan).items()
        if late > early * _MOST_GROWTH + _SLACK.get(name, 0)
    ] + [f"the logs took {each.logs_mb:.0f} MB" for each in samples if each.logs_mb > _MOST_LOGS_MB]


def _measure(site: Site, config: Config, folder: Path, day: int, starter: Executor) -> Sample:
    paths = [path for path in config.data_dir.rglob("*") if path.is_file() and path.suffix != ".reserve"]
    sizes = {str(path.relative_to(config.data_dir)): path.stat().st_size / 1e6 for path in paths}
    logs = sizes.pop("rows.duckdb.wal", 0) + sizes.pop("journal.sqlite-wal")
    gc.collect()
    pa.default_memory_pool().release_unused()
    memory, objects = psutil.Process().memory_info().rss / 1e6, len(gc.get_objects())
    # A copy is what a kill would leave. Once it has been started and stopped, its files have all that the logs had.
    copy = replace(config, data_dir=shutil.copytree(config.data_dir, folder / "copy"))
    starts = [starter.submit(_start_seconds, copy, folder, site.clock.seconds()).result() for _ in range(3)]
    start = min(starts[1:]) * 1000
    sizes |= {name: (copy.data_dir / name).stat().st_size / 1e6 for name in ("rows.duckdb", "journal.sqlite")}
    shutil.rmtree(copy.data_dir)
    in_files = sum(size for name, size in sizes.items() if name.startswith("rows/"))
    disk = sum(sizes.values()), len(sizes), in_files, sizes["rows.duckdb"], sizes["journal.sqlite"]
    return Sample(day, *disk, len(site.store.tables()), start, memory, objects, logs)


def _start_seconds(config: Config, folder: Path, now: float) -> float:
    """Return the CPU time from a start to its first answer."""
    began = time.process_time()
    site = Site(config, now, folder)
    site.query(str(TableName("site.Router", "site.Router.ports")), "COUNT(value)", start_time="now-1d", end_time="now")
    seconds = time.process_time() - began
    site.stop()
    return seconds
