"""Series: rates, disk and ingestion beside Debian's VictoriaMetrics, on the same data.

Every time is the servers' CPU time. A query meets its target only if the two answers also agree within 1%.
"""

import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import click

from benchmarks import series_data as data
from benchmarks.figures import Figure, show
from benchmarks.series_cpu import CpuClock, cpu_of, wait_until_quiet
from benchmarks.series_data import DAY, HOUR, SECOND, Fleet
from benchmarks.series_loading import Load, clock_of, collector_with, victoria_with
from benchmarks.series_questions import Question, difference
from benchmarks.series_victoria import Victoria
from testbed import jvm
from testbed.cassandra import Cassandra
from testbed.collector import Collector

_QUICK = 0.1
_NOISE = 1.1
"""Two measurements of the same work may differ by this much."""


class Race(NamedTuple):
    """It has each side's CPU time for one question, and how far their answers differ."""

    ours: float
    theirs: float
    difference: float

    def figure(self, what: str, target: str = "", met: bool | None = None) -> Figure:
        beside = f"VictoriaMetrics {_ms(self.theirs)}; {self.theirs / self.ours:.2f}x its speed"
        beside += f"; the answers differ by {self.difference:.2%}"
        return Figure(what, _ms(self.ours), beside, target, met if self.difference <= 0.01 else False)

    def at_least(self, what: str, times: float) -> Figure:
        return self.figure(what, f"{times:g}x its speed", self.ours * times <= self.theirs)

    def within(self, what: str, limit: float, of: str) -> Figure:
        return self.figure(what, f"{_ms(limit)}, {of}", self.ours <= limit)


def race(collector: Collector, server: Victoria, question: Question, node: CpuClock | None = None) -> Race:
    """The answers that are compared also warm both sides up. Cassandra's clock is coarse, so it gets longer rounds."""
    apart = difference(question.ours(collector), question.theirs(server))
    own = clock_of(collector)
    cpu, least = (own, 0.15) if node is None else (lambda: own() + node(), 1)
    ours = cpu_of(partial(question.ours, collector), cpu, least)
    return Race(ours, cpu_of(partial(question.theirs, server), server.cpu, 0.15), apart)


@dataclass(frozen=True)
class Run:
    """It says where a run keeps its data, and what share of the routers it has."""

    folder: Path
    scale: float

    def routers(self, count: int) -> int:
        return max(1, round(count * self.scale))

    @property
    def yardstick(self) -> Fleet:
        return data.Yardstick(self.routers(100), 72)

    def place(self, fleet: Fleet, server: str) -> Path:
        return self.folder / f"{type(fleet).__name__}-{fleet.routers}x{fleet.hours}h" / server


def compacted(run: Run, fleet: Fleet) -> Iterator[Figure]:
    """Measure the embedded store after `pbtwist compact`, and VictoriaMetrics after a forced merge."""
    with (
        victoria_with(run.place(fleet, "victoria"), fleet) as (server, theirs),
        collector_with(run.place(fleet, "embedded"), fleet) as (collector, ours),
    ):
        series = fleet.routers * len(fleet.entries(fleet.column))
        size = f"{series:,} series, {fleet.hours} hours, {ours.rows / 1e6:.1f} M rows"
        yield from _storage(fleet.title, size, ours, theirs)
        ask, every, title = partial(race, collector, server), Question.about(fleet), fleet.title
        top = ask(every.top_ten())
        yield top.at_least(f"{title}: top 10", 10)
        yield ask(every.hourly_total()).at_least(f"{title}: total by the hour", 10)
        yield ask(every.total()).at_least(f"{title}: total by 5 minutes", 1)
        for what, question in (
            ("one port by `=`", every.one_port()),
            ("one port by regex", every.one_port(regex=True)),
            ("one router over a day", every.one_router()),
        ):
            yield ask(question).within(f"{title}: {what}", top.theirs / 15, "a fifteenth of its top 10")
        yield ask(every.chart(fleet.function)).figure(f"{title}: the page's chart")


def _storage(title: str, size: str, ours: Load, theirs: Load) -> Iterator[Figure]:
    seconds = ours.seconds + ours.tidying_seconds
    yield Figure(
        f"{title} ({size}): ingestion with compaction",
        f"{ours.rows / seconds:,.0f} rows per CPU-second;"
        f" {seconds:.1f} s, with compaction at work for {ours.compaction_seconds:.1f} s",
        f"VictoriaMetrics {ours.rows / theirs.seconds:,.0f}, before a merge of {theirs.tidying_seconds:.1f} s;"
        f" {theirs.seconds / seconds:.2f}x its speed",
        "2x its speed",
        2 * seconds <= theirs.seconds,
    )
    yield _peak_memory(title, ours)
    yield Figure(
        f"{title}: disk, with summaries",
        f"{ours.disk_bytes / ours.rows:.2f} bytes a row",
        f"VictoriaMetrics {theirs.disk_bytes / ours.rows:.2f}; {ours.disk_bytes / theirs.disk_bytes:.2f}x its bytes",
        "at most 1.1x",
        ours.disk_bytes <= 1.1 * theirs.disk_bytes,
    )


def _peak_memory(title: str, load: Load) -> Figure:
    what = f"{title}: peak memory of ingestion and compaction"
    return Figure(what, f"{load.peak_memory / 1e6:.0f} MB", "", "under 500 MB", load.peak_memory < 500e6)


def live(run: Run) -> Iterator[Figure]:
    """Measure both sides as they are when they have been fed in order, and left to tidy up by themselves."""
    fleet = run.yardstick
    with (
        victoria_with(run.place(fleet, "victoria-live"), fleet, whole=False, merged=False) as (server, _),
        collector_with(run.place(fleet, "embedded-live"), fleet, compacted=False) as (collector, _),
    ):
        for span, length in (("hour", HOUR), ("day", DAY)):
            recent = Question.about(fleet).last(length)
            for what, question in (("top 10", recent.top_ten()), ("total by 5 minutes", recent.total())):
                yield race(collector, server, question).at_least(f"no `compact`, the last {span}: {what}", 0.5)


def month(run: Run) -> Iterator[Figure]:
    """Measure thirty days against three. The data ends where the yardstick's does, so that none lies in the future."""
    fleet = data.Yardstick(run.routers(20), 30 * 24, run.yardstick.end - 30 * DAY)
    whole = replace(Question.about(fleet), start=fleet.start + 1033 * SECOND, end=fleet.end - 1421 * SECOND)

    def questions(span: Question) -> dict[str, Question]:
        charts = {f"the page's chart of {function}": span.chart(function) for function in ("RATE", "AVG")}
        return {"top 10": span.top_ten(), **charts}

    def peak_memory(span: Question) -> int:
        with collector_with(run.place(fleet, "embedded"), fleet) as (fresh, _):
            for question in questions(span).values():
                question.ours(fresh)
            return fresh.peak_memory()

    with (
        victoria_with(run.place(fleet, "victoria"), fleet, whole=False) as (server, _),
        collector_with(run.place(fleet, "embedded"), fleet) as (collector, load),
    ):
        title = f"30 days, {load.rows / 1e6:.1f} M rows"
        raw = race(collector, server, Question.about(fleet).last(3 * DAY).total())
        yield raw.figure(f"{title}: three days of raw rows, as the total by 5 minutes")
        for what, question in questions(whole).items():
            yield race(collector, server, question).within(f"{title}: {what}", raw.ours, "as three days of raw rows")
    short, long = peak_memory(whole.last(3 * DAY)), peak_memory(whole)
    beside = f"{short / 1e6:.0f} MB over 3 days; {long / short:.2f}x"
    what = f"{title}: peak memory of those queries"
    yield Figure(what, f"{long / 1e6:.0f} MB", beside, f"the same, within {_NOISE}x", long <= _NOISE * short)


def cassandra(run: Run) -> Iterator[Figure]:
    """Count the CPU time of the collector and of Cassandra together."""
    if not jvm.available():
        yield Figure("series on Cassandra", "not run: it needs Java and Maven")
        return
    fleet = run.yardstick
    with (
        victoria_with(run.place(fleet, "victoria"), fleet) as (server, _),
        Cassandra(run.place(fleet, "cassandra-node"), measuring=True) as node,
        collector_with(run.place(fleet, "cassandra"), fleet, *node.flags("series")) as (collector, load),
    ):
        node.nodetool("flush")
        node.nodetool("compact", "series")
        wait_until_quiet(node.cpu_seconds)
        ask, every = partial(race, collector, server, node=node.cpu_seconds), Question.about(fleet)
        scan = ask(every.total())
        what = f"Cassandra: total by 5 minutes, at {load.rows / scan.ours / 1e6:.1f} M rows per CPU-second"
        yield scan.within(what, load.rows / 2e6, "or 2 M rows per CPU-second")
        yield ask(every.top_ten()).at_least("Cassandra: top 10", 1)
        yield ask(every.hourly_total()).at_least("Cassandra: total by the hour", 1)
        yield ask(every.one_port()).within("Cassandra: one port", scan.ours / 50, "a fiftieth of that full scan")


def requests(run: Run) -> Iterator[Figure]:
    """Measure a table whose rows are all series of their own. A directory of them would show in its disk and memory."""
    fleet = data.RequestLog(run.routers(40), 6)
    trace = str(next(fleet.readings()).values["id"][100, 0, 0])
    questions = {
        "latency by status and 5 minutes": (["T=300", "status", "AVG(millis)"], []),
        "one request by its id": (["T", "millis"], [{"name": "trace", "op": 1, "value": trace}]),
    }

    def costs(server: str, held: bool) -> tuple[Load, dict[str, float]]:
        with collector_with(run.place(fleet, server), fleet, compacted=not held, held=held) as (collector, load):
            found = {"ingestion": load.seconds + load.tidying_seconds}
            for what, (select, where) in questions.items():
                ask = partial(collector.query, fleet.table, *select, where=where)
                if not ask():
                    raise AssertionError(f"there are no rows for {what}")
                found[what] = cpu_of(ask, clock_of(collector), 0.3)
            return load, found

    (raw, before), (load, after) = costs("embedded-raw", True), costs("embedded", False)
    title, target = f"{fleet.title}, {load.rows / 1e6:.1f} M rows", f"no more, within {_NOISE}x"
    for what, seconds in after.items():
        beside = f"{_ms(before[what])} with no compaction; {seconds / before[what]:.2f}x"
        yield Figure(f"{title}: {what}", _ms(seconds), beside, target, seconds <= _NOISE * before[what])
    growth = load.disk_bytes / raw.disk_bytes
    beside = f"{raw.disk_bytes / raw.rows:.1f} with no compaction; {growth:.2f}x"
    measured = f"{load.disk_bytes / load.rows:.1f} bytes a row"
    yield Figure(f"{title}: disk, with any directory", measured, beside, "no more, within 1.02x", growth <= 1.02)
    yield _peak_memory(title, load)


def _ms(seconds: float) -> str:
    return f"{seconds * 1000:,.1f} ms"


SECTIONS: dict[str, Callable[[Run], Iterator[Figure]]] = {
    "fleet": lambda run: compacted(run, run.yardstick),
    "live": live,
    "month": month,
    "cassandra": cassandra,
    "requests": requests,
    "ten-seconds": lambda run: compacted(run, data.TenSeconds(run.routers(100), 24)),
    "gauges": lambda run: compacted(run, data.Gauges(run.routers(100), 72)),
    "many-series": lambda run: compacted(run, data.ManySeries(run.routers(1000), 2)),
    "nested": lambda run: compacted(run, data.Nested(run.routers(75), 72)),
    "lifelike": lambda run: compacted(run, data.Lifelike(run.routers(100), 72)),
}


def measure(quick: bool = False) -> Iterator[Figure]:
    return _measure((), _QUICK if quick else 1, None)


def _measure(sections: Sequence[str], scale: float, keep: Path | None) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        for section in sections or SECTIONS:
            yield from SECTIONS[section](Run((keep or Path(folder)).absolute(), scale))


@click.command()
@click.argument("sections", nargs=-1, type=click.Choice(list(SECTIONS)))
@click.option("--scale", type=click.FloatRange(0, min_open=True), default=1.0, help="Multiply the number of routers.")
@click.option("--keep", type=Path, help="Keep the data here. A later run with this folder repeats only the queries.")
def main(sections: Sequence[str], scale: float, keep: Path | None) -> None:
    """Run the series benchmark, or the named sections of it."""
    show(_measure(sections, scale, keep))


if __name__ == "__main__":
    main()
