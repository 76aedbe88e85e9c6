"""Each type's own retention, on both stores."""

import math

import numpy as np
import pytest

from pbtwist.config.settings import load_config
from pbtwist.core.rows import ARRIVED, TIME, Column, TableName
from pbtwist.stores.retention import Retention
from testbed.collector import wait_for
from tests.stores.support import HOUR, NOON, make_rows, now
from tests.stores.test_collector import deliver, message
from tests.stores.test_compaction import upkeep_of
from tests.support import ROOT

DAY = 86400
VALUE = Column("x.value", "int")


@pytest.mark.parametrize(
    ("stat_name", "stat_attr", "days"),
    [
        ("demo.Router", "demo.Router", 365),
        ("demo.Router", "demo.Router.ports", 365),
        ("demo.Router", "demo.Router.ports.queues", 7),
        ("demo.Router", "demo.Router.ports.queues.drops", 7),
        ("demo.Router", "demo.Router.ports.queues_2", 365),
        ("demo.Router.Card", "demo.Router.Card", 90),  # It is another type, which is only declared inside that one.
        ("demo.RouterLog", "demo.RouterLog", 90),
        ("perf3gpp", "perf3gpp", None),
        ("gnmi", "system.memory", 30),
        ("gnmi", "interfaces.interface.state.counters", 730),
        ("cisco", "interfaces.interface", 90),
    ],
)
def test_the_manuals_settings_mean_what_it_says(tmp_path, stat_name, stat_attr, days):
    manual = (ROOT / "docs" / "retention.md").read_text()
    (tmp_path / "pbtwist.toml").write_text(manual.split("```toml")[1].split("```")[0])
    retention = Retention.of(load_config(tmp_path / "pbtwist.toml"))
    assert retention.seconds(TableName(stat_name, stat_attr)) == (days and days * DAY)


def compact(store, folder, table):
    outstanding = (upkeep := upkeep_of(store, folder)).outstanding(table)
    return sum(iter(lambda: upkeep.step(table, lambda: None, outstanding), None))


def test_each_table_keeps_exactly_its_own_rows_raw_and_in_blocks(open_store, tmp_path):
    store, began = open_store(), now()
    store.reload(10 * DAY, Short=DAY, Short__kept=30 * DAY, Kept=math.inf, gnmi=3 * DAY)
    kept_for = {
        TableName("Plain", "Plain"): 10,
        TableName("Short", "Short"): 1,
        TableName("Short", "Short.child"): 1,
        TableName("Short", "Short.kept"): 30,
        TableName("Kept", "Kept.child"): math.inf,
        TableName("gnmi", "system.memory"): 3,
    }
    ages = np.array([4000 * 24, 30 * 24 + 1, 29 * 24, 10 * 24 + 1, 9 * 24, 73, 60, 25, 12, 0])
    columns = {VALUE: ages, TIME: NOON + ages, ARRIVED: began - ages * HOUR}
    store.write(*(make_rows(columns, table=table) for table in kept_for))
    for table, days in kept_for.items():
        true = ages[ages < days * 24].tolist()
        assert store.read(VALUE, table=table) == true
        assert compact(store, tmp_path, table) >= len(true)
        assert store.read(VALUE, table=table) == true


@pytest.mark.parametrize("kind", ["embedded", "cassandra"])
def test_a_reload_changes_a_types_retention_and_its_tables_go_while_others_stay(start, kind, request):
    flags = (
        request.getfixturevalue("cassandra").flags(request.getfixturevalue("keyspace")) if kind != "embedded" else ()
    )
    collector = start(*flags, config='retention = "30d"')
    deliver(collector, message("Kept", n=1))
    collector.reload('retention = "3s"\n[types.Kept]\nretention = "forever"\n[types.Long]\nretention = "7300d"')
    assert "need a restart" not in collector.log
    deliver(collector, *(message(name, n=2, q=[{"drops": 3}]) for name in ("Brief", "Kept", "Long")))

    def names():
        return collector.cli("tables", "--format", "names").stdout.replace("StatTable.", "").split()

    wait_for(lambda: names() == ["Kept.Kept", "Kept.Kept.q", "Long.Long", "Long.Long.q"], names, every=0.5)
    assert collector.query("Kept.Kept", "SUM(n)") == [{"SUM(n)": 3}]
    assert collector.query("Long.Long.q", "drops") == [{"drops": 3}]
