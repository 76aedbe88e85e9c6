"""Questions about a fleet, each put to a collector and to VictoriaMetrics, and how far their answers differ."""

import json
from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, NamedTuple, Self

from benchmarks.series_data import DAY, HOUR, SECOND, Fleet
from benchmarks.series_victoria import Victoria
from pbtwist.query.request import bucket_for
from testbed.collector import Collector, http

Answer = dict[tuple[str, ...], dict[int, float]]
"""Each group has a value for the start of each bucket."""

_METRICSQL = {"RATE": ("rate", "sum"), "AVG": ("avg_over_time", "avg")}
"""These are the functions over time and over series. Averages of averages serve, as all series report equally often."""


class Term(NamedTuple):
    name: str
    value: str
    regex: bool = False


@dataclass(frozen=True)
class Question:
    """It asks for one aggregate of the fleet's column, from `start` until just before `end`."""

    fleet: Fleet
    start: int
    end: int
    function: str
    bucket: int = 0  # With 0, the range is one bucket.
    split: bool = False  # Each series is a group. Otherwise all are one group.
    top: int = 0
    where: tuple[Term, ...] = ()

    @classmethod
    def about(cls, fleet: Fleet) -> Self:
        return cls(fleet, fleet.start, fleet.end, fleet.function)

    def last(self, length: int) -> Self:
        return replace(self, start=max(self.start, self.end - length))

    def top_ten(self) -> Self:
        return replace(self, split=True, top=10)

    def total(self, bucket: int = 300 * SECOND) -> Self:
        return replace(self, bucket=bucket)

    def hourly_total(self) -> Self:
        return self.total(HOUR)

    def one_port(self, regex: bool = False) -> Self:
        """Ask for a port that is busy in every fleet. A regex has a class, so that neither side takes it for `=`."""
        tags = {self.fleet.tags[0]: self.fleet.names[0], **self.fleet.entries(self.fleet.column)[3]}
        where = tuple(
            Term(name, f"[{value[0]}_]{value[1:]}", True) if regex and not value.isdecimal() else Term(name, value)
            for name, value in tags.items()
        )
        return replace(self.total(), split=True, where=where)

    def one_router(self) -> Self:
        return replace(self.last(DAY).total(), where=(Term(self.fleet.tags[0], self.fleet.names[0]),))

    def chart(self, function: str) -> "Chart":
        # MetricsQL widens a window that is shorter than the time between reports, so no bucket is under five minutes.
        bucket = max(300 * SECOND, bucket_for(self.end - self.start, Chart.POINTS))
        return Chart(self.fleet, self.start, self.end, function, bucket, split=True, top=10)

    @property
    def tags(self) -> tuple[str, ...]:
        return self.fleet.tags if self.split else ()

    @property
    def select(self) -> list[str]:
        return [*(f"{tag} AS {tag}" for tag in self.tags), f"{self.function}({self.fleet.column}) AS value"]

    def ours(self, collector: Collector) -> Answer:
        rows = collector.query(
            self.fleet.table,
            *([f"T={self.bucket // SECOND}"] if self.bucket else []),
            *self.select,
            start_time=self.start,
            end_time=self.end - 1,
            where=[{"name": term.name, "op": 8 if term.regex else 1, "value": term.value} for term in self.where],
            **({"top": self.top} if self.top else {}),
        )
        return self._gather([(row, row.get("T=", self.start), row["value"]) for row in rows if "value" in row])

    def theirs(self, server: Victoria) -> Answer:
        """MetricsQL gives a window the time of its end, and pbtwist gives a bucket the time of its start."""
        over_time, over_series = _METRICSQL[self.function]
        terms = ",".join(f'{term.name}{"=~" if term.regex else "="}"{term.value}"' for term in self.where)
        window = self.bucket or self.end - self.start
        query = f"{over_time}({self.fleet.column}{{{terms}}}[{window // SECOND}s])"
        if self.top:
            query = f"topk_avg({self.top}, {query})"
        elif not self.split:
            query = f"{over_series}({query})"
        first = (self.start // window * window if self.bucket else self.start) + window
        times = {"start": first // SECOND, "end": self.end // SECOND, "step": window // SECOND}
        return self._gather(
            [
                (series["metric"], int(time) * SECOND - window, float(value))
                for series in server.ask("query_range", query=query, **times)
                for time, value in series["values"]
            ]
        )

    def _gather(self, points: list[tuple[dict[str, Any], int, float]]) -> Answer:
        """Leave out the buckets that an end of the range cuts, as MetricsQL has only whole windows."""
        answer: Answer = defaultdict(dict)
        for tags, time, value in points:
            if self.start <= time <= self.end - self.bucket:
                answer[tuple(str(tags[tag]) for tag in self.tags)][time] = value
        return answer


class Chart(Question):
    """It is the request that the page makes when a column is clicked, which gives the legend's figures too."""

    POINTS = 120

    def request(self, collector: Collector) -> dict[str, object]:
        table, field = f"StatTable.{self.fleet.table}", f"{self.function}({self.fleet.column})"
        select = [f"T={self.bucket // SECOND}", *_series_tags(collector.api, table), field + " * 8" * self._is_bits]
        times = {"start_time": str(self.start), "end_time": str(self.end - 1000)}
        return {"table": table, "select_fields": select, **times, "where": "", "top": self.top, "sort": 1}

    def ours(self, collector: Collector) -> Answer:
        rows = _fetch(f"{collector.api}/analytics/query?with=totals", self.request(collector))["value"]
        key, scale = f"{self.function}({self.fleet.column})" + " * 8" * self._is_bits, 8 if self._is_bits else 1
        return self._gather([(row, row["T="], row[key] / scale) for row in rows if "T=" in row and key in row])

    @property
    def _is_bits(self) -> bool:
        """Every fleet's counter is one of bytes, which the page draws as bits."""
        return self.function == "RATE"


@cache
def _series_tags(api: str, table: str) -> list[str]:
    """The page splits by every tag that may tell series apart. It knows those before the click."""
    schema = _fetch(f"{api}/analytics/table/{table}/schema")
    names = {name for each in schema["series"] for name in (*each["keys"], *each["tags"])}
    return [column["short_name"] for column in schema["columns"] if column["name"] in names]


def _fetch(url: str, body: object = None) -> Any:
    status, answer = http(url, body=body)
    if status != 200:
        raise RuntimeError(f"{status}: {answer.decode()}")
    return json.loads(answer)


def difference(ours: Answer, theirs: Answer) -> float:
    """Return the sum of the differences between the points, as a share of the sum of the points.

    A point that one side lacks counts in full. Groups that only one side has are compared by their sums, since a near
    tie for the last place among the top ten may go either way.
    """
    size = sum(abs(value) for points in theirs.values() for value in points.values())
    if not size:
        raise AssertionError(f"VictoriaMetrics' answer is empty, or all zeros: {str(theirs)[:200]}")
    shared = ours.keys() & theirs.keys()
    apart = sum(
        abs(ours[group].get(time, 0) - theirs[group].get(time, 0))
        for group in shared
        for time in ours[group].keys() | theirs[group].keys()
    )
    mine, others = (sum(sum(side[group].values()) for group in side.keys() - shared) for side in (ours, theirs))
    return (apart + abs(mine - others)) / size
