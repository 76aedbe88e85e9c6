"""Everyday questions on the yardstick's fleet: beside Debian's VictoriaMetrics, and in SQL beside the other language.

Every time is the servers' CPU time. A query meets its target only if the two answers also agree.
"""

import json
import statistics
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import click

from benchmarks.figures import Figure, show
from benchmarks.series import Race, Run
from benchmarks.series_cpu import CpuClock, cpu_of
from benchmarks.series_data import DAY, HOUR, SECOND, Fleet
from benchmarks.series_loading import clock_of, collector_with, victoria_with
from benchmarks.series_questions import Answer, difference
from benchmarks.series_victoria import Victoria
from testbed.collector import Collector, http

Rows = list[dict[str, Any]]

_QUICK = 0.1
_ALLOWED = 1.3
_TURNS = 15
_RATES = "rates('ports', 'in_octets', {})"
_WHOLE = "since := make_timestamptz({start}), until := make_timestamptz({end} - 1)"
_RANGE = "T >= make_timestamptz({start}) AND T < make_timestamptz({end})"
_PORT = "name = 'r000' AND port = 'xe-0/0/3'"


class Pair(NamedTuple):
    """It is one question in both languages. Each answer has a column `value`, in the same order."""

    what: str
    sql: str
    select: str
    more: dict[str, object] = {}  # noqa: RUF012 (nothing changes it)
    length: int | None = None  # It is about so much time before the fleet's end, or else about all.


PAIRS = (
    Pair(
        "top 10 rates",
        f"SELECT name, port, rate AS value FROM {_RATES.format(_WHOLE)} ORDER BY 3 DESC LIMIT 10",
        "name,port,RATE(in_octets) AS value",
        {"top": 10},
    ),
    *(
        Pair(
            f"total rate by {words}",
            f"SELECT T, sum(rate) AS value FROM {_RATES.format(repr(width))} WHERE {_RANGE} GROUP BY T ORDER BY T",
            f"T={width},RATE(in_octets) AS value",
        )
        for words, width in (("the hour", "1h"), ("5 minutes", "5m"))
    ),
    Pair(
        "one port's rate by 5 minutes",
        f"SELECT T, sum(rate) AS value FROM {_RATES.format('''INTERVAL 5 MINUTES''')} WHERE {_RANGE} AND {_PORT}"
        " GROUP BY T ORDER BY T",
        "T=5m,RATE(in_octets) AS value",
        {"where": "name=r000 AND port=xe-0/0/3"},
    ),
    Pair(
        "one port's rows of an hour",
        f"SELECT T, in_octets AS value FROM ports WHERE {_RANGE} AND {_PORT} ORDER BY T",
        "T,in_octets AS value",
        {"where": "name=r000 AND port=xe-0/0/3"},
        HOUR,
    ),
    Pair(
        "each router's average by the hour",
        f"SELECT date_trunc('hour', T) AS hour, name, avg(speed) AS value FROM ports WHERE {_RANGE}"
        " GROUP BY ALL ORDER BY 1, 2",
        "T=1h,name,AVG(speed) AS value",
    ),
    Pair(
        "the greatest by 5 minutes, of a day's rows",
        f"SELECT time_bucket(INTERVAL 5 MINUTES, T) AS bucket, max(in_octets) AS value FROM ports WHERE {_RANGE}"
        " GROUP BY ALL ORDER BY 1",
        "T=5m,MAX(in_octets) AS value",
        length=DAY,
    ),
    Pair(
        "each port's latest value",
        f"SELECT name, port, in_octets AS value FROM latest('ports', 'in_octets', {_WHOLE}) ORDER BY 1, 2",
        "name,port,LAST(in_octets) AS value",
    ),
)
BILLING = (
    f"SELECT name, port, quantile_disc(rate, 0.95) AS value FROM {_RATES.format('''INTERVAL 5 MINUTES''')}"
    f" WHERE {_RANGE} GROUP BY ALL"
)


def in_sql(collector: Collector, text: str, start: int, end: int) -> Rows:
    status, body = http(f"{collector.api}/analytics/sql", {"sql": text.format(start=start, end=end)})
    if status != 200:
        raise RuntimeError(f"{status}: {body.decode()}")
    return json.loads(body)["value"]


def beside_victoria(collector: Collector, server: Victoria, fleet: Fleet) -> Iterator[Figure]:
    def race(ours: Callable[[], Rows], metricsql: str) -> Race:
        theirs = partial(server.ask, "query", query=metricsql, time=fleet.end // SECOND)
        apart = difference(
            _by_port(ours()), _by_port(each["metric"] | {"value": each["value"][1]} for each in theirs())
        )
        return Race(cpu_of(ours, clock_of(collector), 0.15), cpu_of(theirs, server.cpu, 0.15), apart)

    def latest(length: int) -> Race:
        times = {"start_time": fleet.end - length, "end_time": fleet.end}
        ours = partial(collector.query, fleet.table, "name", "port", "LAST(in_octets) AS value", **times)
        return race(ours, f"last_over_time(in_octets[{length // SECOND}s])")

    billing = partial(in_sql, collector, BILLING, fleet.start, fleet.end)
    theirs = f"quantile_over_time(0.95, rate(in_octets[5m])[{fleet.hours}h:5m])"
    yield race(billing, theirs).at_least("billing: the 95th percentile of each port's 5-minute rates", 1)
    yield latest(fleet.end - fleet.start).at_least(f"each port's latest value, within {fleet.hours} hours", 1)
    yield latest(300 * SECOND).at_least("each port's latest value, within 5 minutes", 1)


def _by_port(rows: Iterable[dict[str, Any]]) -> Answer:
    return {(row["name"], row["port"]): {0: float(row["value"])} for row in rows}


def both_languages(collector: Collector, fleet: Fleet) -> Iterator[Figure]:
    for what, text, select, more, length in PAIRS:
        start, end = fleet.end - length if length else fleet.start, fleet.end
        sql = partial(in_sql, collector, text, start, end)
        other = partial(collector.query, fleet.table, *select.split(","), start_time=start, end_time=end - 1, **more)
        first, second = ({(): dict(enumerate(row["value"] for row in ask()))} for ask in (sql, other))
        agree = difference(first, second) < 1e-9
        ours, theirs = _in_turns(clock_of(collector), sql, other)
        beside = f"the other language {theirs * 1000:,.1f} ms; {ours / theirs:.2f}x" + "; the answers differ" * (
            not agree
        )
        met = agree and ours <= _ALLOWED * theirs
        yield Figure(f"SQL: {what}", f"{ours * 1000:,.1f} ms", beside, f"at most {_ALLOWED}x", met)


def _in_turns(cpu: CpuClock, *works: Callable[[], object]) -> list[float]:
    """Return the median CPU time of each. They take turns, so that a busy machine slows them alike."""

    def cost(work: Callable[[], object]) -> float:
        before = cpu()
        work()
        return cpu() - before

    return [statistics.median(costs) for costs in zip(*(list(map(cost, works)) for _ in range(_TURNS)), strict=True)]


def measure(quick: bool = False) -> Iterator[Figure]:
    return _measure(_QUICK if quick else 1, None)


def _measure(scale: float, keep: Path | None) -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as folder:
        run = Run((keep or Path(folder)).absolute(), scale)
        fleet = run.yardstick
        with collector_with(run.place(fleet, "embedded"), fleet) as (collector, _):
            with victoria_with(run.place(fleet, "victoria"), fleet) as (server, _):
                yield from beside_victoria(collector, server, fleet)
            yield from both_languages(collector, fleet)


@click.command()
@click.option("--scale", type=click.FloatRange(0, min_open=True), default=1.0, help="Multiply the number of routers.")
@click.option("--keep", type=Path, help="Keep the data here, or use what the series benchmark has kept.")
def main(scale: float, keep: Path | None) -> None:
    """Run the benchmark of everyday questions."""
    show(_measure(scale, keep))


if __name__ == "__main__":
    main()
