from twisted.internet.defer import maybeDeferred
from twisted.internet.task import Clock
from twisted.logger import capturedLogs, formatEvent

from pbtwist.config.settings import Config, TypeSettings
from pbtwist.core.rows import TableName
from pbtwist.ops.expiry import UnusedRetentions
from pbtwist.runtime.component import Context
from pbtwist.stores.embedded.store import EmbeddedStore
from testbed.year.site import Site
from tests.stores.support import N, make_rows

DAY = 86400


def test_a_name_that_covers_no_table_is_told_once_a_day(tmp_path):
    types = dict.fromkeys(["demo.Ruoter", "demo.Router.ports", "gnmi"], TypeSettings(retention=900 * DAY))
    context = Context(clock := Clock(), Config(data_dir=tmp_path, types=types), worker=lambda *_: maybeDeferred)
    store, tables = EmbeddedStore(context), [TableName("demo.Router", "demo.Router.ports.q"), TableName("gnmi", "a.b")]
    store._write([make_rows({N: [1]}, table=table) for table in tables])
    UnusedRetentions(store).startService()
    with capturedLogs() as events:
        clock.pump([60, 60, DAY, 60])
    told = 'The `retention` of [types."demo.Ruoter"] covers none of the stored tables; the nearest are demo.Router, '
    assert [formatEvent(event)[: len(told)] for event in events] == [told] * 2
    store._close()


def test_a_name_that_spares_rows_is_a_problem_until_it_covers_a_table(tmp_path):
    types = dict.fromkeys(["demo.Router2", "demo.Switch"], TypeSettings(retention=900 * DAY))
    config = Config(data_dir=tmp_path, retention=DAY, types=types)
    store = EmbeddedStore(Context(clock := Clock(), config, worker=lambda *_: maybeDeferred))
    store._write([make_rows({N: [1]}, table=TableName("demo.Router", "demo.Router"))])
    (watch := UnusedRetentions(store)).startService()
    clock.advance(60)
    (problem,) = watch.status()
    assert '"demo.Router2"] covers no table, and seems meant for StatTable.demo.Router.demo.Router,' in problem.text
    store._write([make_rows({N: [1]}, 2, table=TableName("demo.Router2", "demo.Router2"))])
    clock.advance(60)
    assert not list(watch.status())
    store._close()


def test_rejects_stay_for_the_longest_retention_and_at_least_a_week(tmp_path):
    for longest, days in [(1, 7), (10, 10), (float("inf"), 13)]:
        (folder := tmp_path / str(longest)).mkdir()
        config = Config(data_dir=folder, retention=60, types={"Kept": TypeSettings(retention=longest * DAY)})
        site = Site(config, start := 1_800_000_000, folder)
        for day in range(13):
            site.go_to(start + day * DAY)
            site.receive([("10.0.0.1", b"\xff")])
        site.go_to(start + 12.5 * DAY)
        counts = site.journal.reject_counts()
        site.stop()
        assert sum(counts.result.values()) == days


def test_rejects_outlast_a_clock_that_jumps_ahead(tmp_path):
    site = Site(Config(data_dir=tmp_path, retention=DAY), start := 1_800_000_000, tmp_path)
    site.receive([("10.0.0.1", b"\xff")])
    site.go_to(start + 60)
    site.store.context.now = lambda: site.clock.seconds() + 365 * DAY
    site.go_to(start + 7200)
    counts = site.journal.reject_counts()
    site.stop()
    assert sum(counts.result.values()) == 1
