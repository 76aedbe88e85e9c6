"""Cutting a block into shards changes no row and no rate, whatever happens to the table afterwards."""

import pytest

from pbtwist.core.roles import Role, marker
from pbtwist.core.rows import ID_LOW, Column
from pbtwist.query.engine import Limits
from pbtwist.series import rates, shards
from pbtwist.series.blocks import Header
from tests.query.support import ListStore, ask, attribute, row, tag

SLOT, PORT, COUNT = tag("slot"), tag("port"), attribute("n", "uint")
DECLARED = frozenset([(Role.KEY, "M.slot"), (Role.KEY, "M.port")])
UNDECLARED = frozenset([(Role.FIRST, "M.slot"), (Role.TAG, "M.port")])


@pytest.fixture(autouse=True)
def tiny_shards(monkeypatch):
    monkeypatch.setattr(shards, "SHARD_ENTRIES", 4)


def reports(times, roles=DECLARED, ports=range(32)):
    """Each port counts 1/s."""
    return [
        row(time, {SLOT: f"s{port // 2}", PORT: f"p{port}", COUNT: 10**6 * port + time, marker(roles): True})
        | {ID_LOW: time << 20 | port}
        for time in times
        for port in ports
    ]


def increase(store, folder):
    (found,) = ask(store, folder, "INCREASE(n)")
    return found["INCREASE(n)"]


def restarted(store):
    store.series = type(store.series)(store)
    return store


def swap_places(store):
    """On Cassandra, columns are in the order of the newest write."""
    store.columns[SLOT.key] = store.columns.pop(SLOT.key)


def change_kind(store):
    store.columns[SLOT.name, "int"] = Column(SLOT.name, "int", True, True)


@pytest.mark.parametrize("change", [swap_places, change_kind])
def test_a_new_order_of_key_columns_loses_nothing(tmp_path, change):
    store = ListStore(reports([10, 20])).compact(tmp_path)
    assert all(Header.parse(each.header).bits for each in store.bundles)
    change(store)
    restarted(store).add(reports([30, 40]))
    assert increase(store, tmp_path) == 32 * 30
    assert sum(each.rows for each in store.compact(tmp_path).bundles) == 32 * 4
    assert increase(store, tmp_path) == 32 * 30


def test_a_series_runs_on_when_its_schema_declares_its_tags_as_keys(tmp_path):
    store = ListStore(reports([10, 20], UNDECLARED)).compact(tmp_path)
    store.add(reports([30, 40]))
    assert increase(store, tmp_path) == 32 * 30
    assert increase(store.compact(tmp_path), tmp_path) == 32 * 30


def test_merging_keeps_rows_whose_key_the_table_no_longer_lists(tmp_path):
    store = ListStore(reports([10, 20])).compact(tmp_path)
    store.add(reports([30], ports=range(100)))
    store.compact(tmp_path, [each for each in store.bundles if not each.header])
    del store.columns[PORT.key]
    assert sum(each.rows for each in restarted(store).compact(tmp_path).bundles) == 32 * 2 + 100


@pytest.mark.parametrize("large", range(4))
def test_a_window_is_cut_by_whichever_share_has_most_of_the_answer(tmp_path, monkeypatch, large):
    """One router has far more series than the others, and they all lie in one share."""
    monkeypatch.setattr(shards, "SHARD_ENTRIES", 16)
    roles, rows, sizes = frozenset([(Role.KEY, "M.a"), (Role.KEY, "M.port")]), [], []
    for router in range(4):
        own = reports(range(10, 410, 10), roles, range(60 if router == large else 1))
        rows += [{tag("a"): f"r{router}"} | each for each in own]
    store, finish = ListStore(rows).compact(tmp_path), rates.Adder.finish

    def watched(*arguments, **more):
        for totals in finish(*arguments, **more):
            sizes.append(len(totals.group))
            yield totals

    monkeypatch.setattr(rates.Adder, "finish", watched)
    found = ask(store, tmp_path, "T=10", "a", "port", "INCREASE(n)", limits=Limits(window_rows=400))
    assert [each["INCREASE(n)"] for each in found] == [10] * 63 * 39
    assert 200 < max(sizes) <= 800
