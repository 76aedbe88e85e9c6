"""Queries that are too large, stopped, or let down by their store."""

import itertools
import threading

import numpy as np
import pyarrow as pa
import pytest

from pbtwist.query import layouts
from pbtwist.query.engine import Engine, Job, Limits
from pbtwist.query.errors import TooSlow
from pbtwist.stores.contract import Bundle, StoreAway
from tests.query.support import NOW, ListStore, S, attribute, plan_of, row, tag

BATCH = 50_000


class Counting(ListStore):
    """Every number of row `n` is `n`. Without `batches` it never ends."""

    def __init__(self, batches=None, then=None, backwards=False):
        super().__init__([row(1, {attribute("n"): 1})])
        self.starts = range(batches)[:: -1 if backwards else 1] if batches else itertools.count()
        self.bundles = {Bundle("all", 1, NOW, BATCH): None}
        self.then = then
        self.given = self.open = 0
        self.under_way = threading.Event()

    def scan(self, rows, scan):
        self.open += 1
        try:
            for start in self.starts:
                numbers = np.arange(start * BATCH, (start + 1) * BATCH) + 1
                arrays = [
                    pa.repeat("a", BATCH) if c.kind == "string" else pa.array(numbers, c.type) for c in scan.columns
                ]
                self.given += BATCH
                self.under_way.set()
                yield pa.record_batch(arrays, schema=scan.schema)
            if self.then:
                raise self.then
        finally:
            self.open -= 1


def test_the_row_limit_is_on_the_answer(ask, fails):
    limits = Limits(rows=BATCH)
    assert len(ask(Counting(1), "n", limits=limits)) == BATCH
    assert ask(Counting(2), "COUNT(*)", limits=limits) == [{"COUNT(*)": 2 * BATCH}]
    assert ask(Counting(2), "n", limits=limits, limit=1, sort=2) == [{"n": 2 * BATCH}]
    assert fails(Counting(2), "n", limits=limits, limit=BATCH + 1)[0] == 403


def test_too_many_rows_are_refused_without_reading_them_all(fails):
    store = Counting()
    status, text = fails(store, "UUID", "n", limits=Limits(rows=1000))
    assert (status, store.open) == (403, 0)
    assert "more than 1,000 rows" in text


def test_a_query_spills_to_disk_up_to_its_limit(ask, fails, tmp_path):
    query = "n", "COUNT(*) AS c", "SUM(n) AS s"
    last = {"limit": 1, "sort": 2}
    assert ask(Counting(60), *query, **last, limits=Limits(memory=64_000_000)) == [
        {"n": 3_000_000, "c": 1, "s": 3_000_000}
    ]
    status, text = fails(Counting(60), *query, **last, limits=Limits(memory=64_000_000, disk=1_000_000))
    assert status == 403
    assert "query_memory" in text
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_rates_of_many_rows_may_come_in_any_order(ask):
    assert ask(Counting(40, backwards=True), "INCREASE(n)", limits=Limits(memory=64_000_000)) == [
        {"INCREASE(n)": 1_999_999}
    ]


def test_an_answer_may_not_fill_the_disk(fails):
    assert "100,000 bytes of disk" in fails(Counting(1), "n", limits=Limits(disk=100_000))[1]


@pytest.mark.parametrize("select", [["SUM(n)"], ["RATE(n)", "MAX(n)"], ["PERCENTILES(n)"]])
def test_another_thread_can_stop_a_query(tmp_path, select):
    store, job = Counting(), Job()
    engine = Engine(store.series, tmp_path, Limits())
    plan = plan_of(engine, *select)
    threading.Thread(target=lambda: store.under_way.wait() and job.stop(TooSlow("enough"))).start()
    with pytest.raises(TooSlow, match="enough"):
        engine.answer(plan, layouts.contrail(plan), job)
    assert store.open == 0


@pytest.mark.parametrize(("select", "backwards"), [("SUM(n)", False), ("UUID", False), ("RATE(n)", True)])
def test_a_store_that_fails_midway_gives_no_partial_answer(ask, select, backwards):
    store = Counting(8, StoreAway("it went"), backwards)
    with pytest.raises(StoreAway, match="it went"):
        ask(store, select)
    assert store.open == 0


def exported(store, folder, limits, *select):
    engine, pieces = Engine(store.series, folder, limits), []
    engine.stream_arrow(plan_of(engine, *select), Job(), pieces.append)
    return pa.ipc.open_stream(b"".join(pieces))


@pytest.mark.parametrize("bucket", ["T", "T=5h", "T=3d"])
def test_an_export_of_rates_goes_a_day_at_a_time_and_cuts_no_bucket(ask, tmp_path, bucket):
    name, counters = tag("name"), (attribute("a"), attribute("b"))
    readings = (
        (hour * 3600 + 900 * router, router) for hour in range(24 * 7) for router in range(3) if hour % 31 != router
    )
    store = ListStore([row(at, {name: f"r{n}", **dict.fromkeys(counters, at**2)}) for at, n in readings], bundle=60)
    select = f"{bucket} AS at", "RATE(a) AS a", "INCREASE(b) AS b", "LAST(a) AS c"
    days = list(filter(len, exported(store, tmp_path, Limits(), *select)))
    rows = (pa.Table.from_batches(days).sort_by("at")).to_pylist()
    assert len(days) >= 3
    assert [{k: v.timestamp() * S if k == "at" else v for k, v in each.items() if v is not None} for each in rows] == [
        pytest.approx(each, rel=1e-12) for each in ask(store, *select)
    ]


@pytest.mark.parametrize("threads", [1, 2])
def test_wide_rows_pass_through_a_few_at_a_time(tmp_path, threads):
    store = ListStore([row(n + 1, {attribute("blob", "bytes"): bytes(300_000)}) for n in range(40)])
    sizes = [len(batch) for batch in exported(store, tmp_path, Limits(threads=threads), "UUID", "blob")]
    assert (sum(sizes), max(sizes)) == (40, 4)
