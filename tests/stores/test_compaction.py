"""Compaction on the real stores: beside readers, other compactors, kills, retention and a full disk."""

import itertools
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from pbtwist.core.rows import ARRIVED, ID_LOW, TIME, Column
from pbtwist.series import census, schedule, shards
from pbtwist.series.arrays import DAY, SECOND
from pbtwist.series.block_writer import BlockWriter
from pbtwist.series.blocks import Header
from pbtwist.series.upkeep import Interrupted, NoRoom, Upkeep
from pbtwist.stores.contract import Scan, StoreAway
from testbed import disks
from testbed.collector import wait_for
from testbed.stores import make_store, scanned
from tests.stores.support import NOON, TABLE, make_rows, now, positions
from tests.support import need, proto

PORT = Column(f"{TABLE.stat_attr}.port", "string", tag=True, series=True)
COUNT = Column(f"{TABLE.stat_attr}.count", "uint")


def write(store, batch, rows=600, ports=20, start=NOON, arrived=None):
    """Each row's count is unique, and each batch follows the last in time."""
    numbers = np.arange(batch * rows, (batch + 1) * rows)
    columns = {PORT: [f"p{n % ports}" for n in numbers], COUNT: numbers, TIME: start + numbers * 10_000}
    store.write(make_rows(columns | {ARRIVED: [arrived or now()] * rows}, batch=batch + 1))


def upkeep_of(store, folder):
    folder.mkdir(exist_ok=True)
    return Upkeep(store.series, folder / "compaction", time.time)


def finish(upkeep):
    outstanding = upkeep.outstanding(TABLE)
    return sum(iter(lambda: upkeep.step(TABLE, lambda: None, outstanding), None))


def bundles(store):
    with store.series.view(TABLE) as view:
        return view.snapshot.bundles


def test_a_day_becomes_one_block_with_the_same_rows_and_late_rows_join_it(store, tmp_path):
    for batch in (0, 1, 3):
        write(store, batch)
    write(store, 4, start=NOON + DAY)
    before, upkeep = store.read(TIME, ARRIVED, ID_LOW, PORT, COUNT), upkeep_of(store, tmp_path)
    assert finish(upkeep) == 2400
    assert sorted((each.rows, bool(each.header)) for each in bundles(store)) == [(600, True), (1800, True)]
    assert store.read(TIME, ARRIVED, ID_LOW, PORT, COUNT) == before
    assert finish(upkeep) == 0

    write(store, 5, start=NOON - 20 * SECOND)
    before = store.read(COUNT)
    finish(upkeep)
    assert sorted(each.rows for each in bundles(store)) == [600, 2400]
    assert store.read(COUNT) == before
    store.drop(TABLE)
    assert not bundles(store)


def test_a_block_of_many_series_has_shards_that_merge_with_those_of_any_other(store, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_ENTRIES", 16)
    upkeep, bits = upkeep_of(store, tmp_path), []
    for batch, ports in enumerate([20, 40, 100, 5]):
        write(store, batch, ports=ports)
        before = store.read(TIME, ARRIVED, ID_LOW, PORT, COUNT)
        finish(upkeep)
        (block,) = bundles(store)
        bits.append(Header.parse(block.header).bits)
        assert store.read(TIME, ARRIVED, ID_LOW, PORT, COUNT) == before
    assert bits == [0, 2, 3, 3]
    with store.series.view(TABLE) as view:
        assert sum(each.rows for each in view.shards(block).values()) == 2400
        assert max(view.block(each).header.entries for each in view.shards(block).values()) < 32


def test_new_blocks_that_are_mostly_directory_stay_few(open_embedded, tmp_path, monkeypatch):
    monkeypatch.setattr(schedule, "_MANY_ENTRIES", 500)
    monkeypatch.setattr(schedule, "RAW_ROWS", 500)
    store, start = open_embedded(), now() // DAY * DAY - DAY
    upkeep = Upkeep(store.series, tmp_path / "compaction", lambda: start / SECOND + 3600)
    for batch in range(14):
        write(store, batch, ports=600, start=start + batch * 200 * SECOND)
        store.series.store.flush(TABLE)
        list(iter(lambda: upkeep.step(TABLE, lambda: None), None))
        assert len(bundles(store)) <= 3
    assert sum(each.rows for each in bundles(store) if each.header) == 14 * 600


def test_readers_see_each_row_once_while_two_compactors_race_with_the_writer(store, tmp_path):
    written = 0

    def compact(name):
        upkeep = upkeep_of(store, tmp_path / name)
        while written < 12:
            finish(upkeep)
        return finish(upkeep)

    write(store, 0)
    with ThreadPoolExecutor() as pool:
        compactors = [pool.submit(compact, name) for name in "ab"]
        try:
            for batch in range(1, 12):
                write(store, batch)
                for _ in range(3):
                    assert store.read(COUNT) == list(range(600 * (batch + 1)))
        finally:
            written = 12
        for each in compactors:
            each.result()
    finish(upkeep_of(store, tmp_path / "c"))
    assert [each.rows for each in bundles(store) if each.header] == [7200]
    assert store.read(COUNT) == list(range(7200))


def test_rows_that_are_each_a_series_stay_raw_and_are_not_looked_at_again(store, tmp_path):
    write(store, 0, rows=5000, ports=5000)
    upkeep = upkeep_of(store, tmp_path)
    assert finish(upkeep) == 0
    assert [(each.scattered, each.header) for each in bundles(store)] == [(True, b"")]
    assert upkeep.step(TABLE, lambda: None) is None
    assert store.read(COUNT) == list(range(5000))


@pytest.mark.parametrize(
    ("cycle", "verdict", "files_read"), [(16, True, 5), (5, True, 5), (4, False, 13), (1, False, 4)]
)
def test_the_census_reads_no_further_than_its_verdict_needs(open_embedded, cycle, verdict, files_read):
    """Each of 16 files has 5,000 ports once, and the same ports come again after `cycle` files."""
    store, read = open_embedded(), []
    for batch in range(16):
        ports = [f"p{batch % cycle}-{n}" for n in range(5000)]
        store.write(make_rows({PORT: ports, COUNT: range(5000), TIME: [NOON + batch] * 5000}, batch=batch + 1))
        store.series.store.flush(TABLE)
    with store.series.view(TABLE, progress=read.append) as view:
        raw = sorted(view.snapshot.bundles, key=lambda each: each.first)
        assert census.is_scattered(view, raw)[0] == verdict
    assert sum(read) == 5000 * files_read


def test_one_varying_text_does_not_make_a_table_look_scattered(open_embedded, tmp_path):
    store, numbers = open_embedded(), range(200_000)
    error = Column(f"{TABLE.stat_attr}.error", "string", tag=True, series=True)
    errors = [None if n % 100 else f"lost at {n}" for n in numbers]
    store.write(make_rows({PORT: [f"p{n % 100}" for n in numbers], error: errors, COUNT: numbers}))
    assert finish(upkeep_of(store, tmp_path)) == 200_000


def test_many_series_are_not_left_raw_for_want_of_readings_so_far(open_embedded, tmp_path):
    """The rows are of a day that is long over, as in a backfill, and each write has one reading of each series."""
    store = open_embedded()
    write(store, 0, start=NOON + 9 * DAY)
    upkeep, rewritten = upkeep_of(store, tmp_path), 0
    for batch in range(1, 8):
        write(store, batch, rows=60_000, ports=60_000)
        rewritten += sum(iter(lambda: upkeep.step(TABLE, lambda: None), None))
    assert not any(each.scattered for each in bundles(store))
    assert rewritten >= 240_000


def test_a_bundle_that_changes_meanwhile_is_left_out_and_the_rest_is_compacted(store, tmp_path):
    write(store, 0, rows=40_000, start=NOON - 3600 * SECOND)
    write(store, 100)
    upkeep, pending = upkeep_of(store, tmp_path), [101]
    outstanding = upkeep.outstanding(TABLE)

    def write_once():
        if pending:
            write(store, pending.pop())
            store.series.store.flush(TABLE)

    assert list(iter(lambda: upkeep.step(TABLE, write_once, outstanding), None)) == [0, 40_000]
    assert [each.rows for each in bundles(store) if each.header] == [40_000]
    assert len(store.read(COUNT)) == 41_200


def test_a_task_that_is_interrupted_leaves_nothing_behind_and_is_due_again(open_embedded, tmp_path):
    store, calls = open_embedded(), itertools.count()
    write(store, 0)
    upkeep = upkeep_of(store, tmp_path)
    outstanding = upkeep.outstanding(TABLE)

    def check():
        if next(calls) == 2:
            raise Interrupted

    with pytest.raises(Interrupted):
        upkeep.step(TABLE, check, outstanding)
    assert not (tmp_path / "compaction").exists()
    assert upkeep.step(TABLE, check, outstanding) == 600


def test_a_kill_at_any_step_loses_and_doubles_nothing_and_leaves_no_file(open_embedded, tmp_path, tmp_path_factory):
    store = open_embedded()
    write(store, 0)
    finish(upkeep_of(store, tmp_path))
    write(store, 1)
    write(store, 2, start=NOON + DAY)
    store.close()
    script, outcomes = Path(__file__).with_name("compact_and_die.py"), []

    def die_at(step):
        folder = shutil.copytree(tmp_path, tmp_path_factory.mktemp("killed") / "data")
        environment = os.environ | {"PYTHONPATH": str(script.parents[2])}
        return folder, subprocess.run([sys.executable, script, folder, str(step)], env=environment).returncode

    for step in itertools.count(1):
        folder, status = die_at(step)
        assert status in (0, 9)
        reopened = make_store(None, data_dir=folder)
        found = pa.Table.from_batches(scanned(reopened, Scan(TABLE, [COUNT])))
        assert sorted(found["c0"].to_pylist()) == list(range(1800)), step
        with reopened.snapshot(TABLE, "") as snapshot:
            outcomes.append(sum(each.rows for each in snapshot.bundles if each.header))
            assert len(list(folder.glob("rows/*/*"))) == sum(each.ready for each in snapshot.bundles), step
        if not status:
            break
    assert (outcomes[0], outcomes[-1]) == (600, 1800)
    assert len(outcomes) > 10


def test_rows_in_a_block_expire_by_their_own_arrival_and_then_leave_the_disk(open_embedded, tmp_path):
    store = open_embedded()
    write(store, 0, arrived=now() - 20 * DAY)
    write(store, 1, arrived=now() - 2 * DAY)
    finish(upkeep_of(store, tmp_path))
    store.close()

    store = open_embedded(retention=10 * 86400)
    assert [each.rows for each in bundles(store)] == [1200]
    assert store.read(COUNT) == list(range(600, 1200))
    assert upkeep_of(store, tmp_path).step(TABLE, lambda: None) == 600
    assert [each.rows for each in bundles(store)] == [600]
    assert len(list(tmp_path.glob("rows/*/*"))) == 1


def test_a_damaged_block_is_named_wherever_the_damage_is(open_embedded, tmp_path):
    store = open_embedded()
    write(store, 0)
    finish(upkeep_of(store, tmp_path))
    (path,) = tmp_path.glob("rows/*/*.block")
    good, named = path.read_bytes(), 0
    expected = store.read(TIME, ARRIVED, PORT, COUNT)
    for place in range(4, len(good), 37):
        path.write_bytes(good[:place] + bytes([good[place] ^ 0x10]) + good[place + 1 :])
        try:
            assert store.read(TIME, ARRIVED, PORT, COUNT) == expected, place
        except StoreAway as error:
            assert f"the block {path.parent.name}/{path.stem} of {TABLE} is damaged" in str(error)
            named += 1
    assert named > 20


STATS = proto('syntax = "proto3"; message Stats { string name = 1; uint64 count = 2; }')


def reports(first, end):
    return [STATS.envelope("Stats", {"name": f"n{n % 5}", "count": n}, NOON + n * SECOND) for n in range(first, end)]


def test_the_command_waits_for_what_was_just_sent_and_says_what_it_did(start):
    collector = start()
    assert collector.cli("compact").stdout == "Nothing was left to compact\n"
    collector.send_tcp(*reports(0, 1000))
    assert collector.cli("compact", "Stats").stdout == "Rewrote 1,000 rows\n"
    assert collector.metric("pbtwist_compaction_rows_total") == 1000
    assert collector.metric("pbtwist_compaction_backlog_rows") == 0
    assert "there is no table 'Stat'" in collector.cli("compact", "Stat").stderr
    assert collector.query("Stats", "SUM(count)", "RATE(count)") == [{"SUM(count)": 499_500, "RATE(count)": 5}]


def test_it_runs_by_itself_once_enough_rows_have_gathered(start):
    collector = start()
    collector.cli("shell", input="import pbtwist.series.compactor as module; module.DELAY = 0").check_returncode()
    port = proto('syntax = "proto3"; message P { string name = 1; uint64 n = 2; } message R { repeated P ports = 1; }')
    ports = [{"name": f"p{n}", "n": n} for n in range(1000)]
    collector.send_tcp(*(port.envelope("R", {"ports": ports}, NOON + n * SECOND) for n in range(120)))
    wait_for(lambda: collector.metric("pbtwist_compaction_rows_total") >= 50_000, lambda: collector.log)
    assert collector.query("R.R.ports", "COUNT(*)") == [{"COUNT(*)": 120_000}]


def test_it_stops_on_a_nearly_full_disk_while_rows_are_still_stored(start, tmp_path):
    need(disks.available(), "root, to mount a small disk")
    with disks.small_disk(tmp_path / "disk", 200) as disk:
        collector = start("--data-dir", disk / "data")
        collector.send_tcp(*reports(0, 1000))
        collector.settle(1000)
        (ballast := disk / "ballast").write_bytes(bytes(shutil.disk_usage(disk).free - (25 << 20)))
        result = collector.cli("compact")
        assert result.returncode == 1
        assert "the disk is nearly full" in result.stderr
        collector.send_tcp(*reports(1000, 1100))
        collector.settle(1100)
        ballast.unlink()
        assert collector.cli("compact").stdout == "Rewrote 1,100 rows\n"
        collector.kill()


def test_series_that_outnumber_the_sample_are_compacted(open_embedded, tmp_path, monkeypatch):
    """Two tags with few values each make many series, as the subscribers of many routers do."""
    monkeypatch.setattr(census, "_MOST_SAMPLED", 10_000)
    store, numbers = open_embedded(), np.arange(10_000)
    router = Column(f"{TABLE.stat_attr}.router", "string", tag=True, series=True)
    tags = {router: [f"r{n // 100}" for n in numbers], PORT: [f"p{n % 100}" for n in numbers]}
    for batch in range(6):
        store.write(make_rows(tags | {COUNT: numbers + batch, TIME: [NOON + batch] * 10_000}, batch=batch + 1))
        store.series.store.flush(TABLE)
    assert finish(upkeep_of(store, tmp_path)) == 60_000


def test_a_disk_that_fills_during_a_task_is_a_lack_of_room_and_the_task_is_done_later(
    reactor, opened, tmp_path, monkeypatch
):
    need(disks.available(), "root, to mount a small disk")
    with disks.small_disk(tmp_path / "disk", 200) as disk:
        write(store := opened(make_store(reactor, data_dir=disk)), 0)
        before, finishing = store.read(COUNT), BlockWriter.finish
        upkeep = upkeep_of(store, disk)
        outstanding = upkeep.outstanding(TABLE)
        monkeypatch.setattr(BlockWriter, "finish", lambda *arguments: (disks.fill(disk), finishing(*arguments))[1])
        with pytest.raises(NoRoom):
            upkeep.step(TABLE, lambda: None, outstanding)
        monkeypatch.undo()
        (disk / "ballast").unlink()
        assert upkeep.step(TABLE, lambda: None, outstanding) == 600
        assert store.read(COUNT) == before


def test_rows_that_another_collector_stored_again_are_kept_once(store, tmp_path):
    """The first repeats meet their originals in one task, and the later ones when blocks are merged."""
    numbers, upkeep = np.arange(600), upkeep_of(store, tmp_path)
    columns = {PORT: [f"p{n % 20}" for n in numbers], COUNT: numbers, TIME: NOON + numbers // 40 * SECOND}
    store.write(first := make_rows(columns))  # Each series has two different rows at each time.
    before = store.read(TIME, ID_LOW, PORT, COUNT)
    for run, repeated in ((8, numbers >= 400), (9, numbers >= 300)):
        store.write(first._replace(positions=positions(run, run, 0, 600)).filter(repeated))
        assert len(store.read(COUNT)) == 600 + repeated.sum()
        finish(upkeep)
        assert store.read(TIME, ID_LOW, PORT, COUNT) == before
        assert [each.rows for each in bundles(store)] == [600]
        assert finish(upkeep) == 0


def test_rows_that_share_an_id_and_differ_in_anything_are_all_kept(store, tmp_path):
    """A producer may give every record one `pbtwist-id`."""
    level, names = Column(f"{TABLE.stat_attr}.level", "double"), Column(f"{TABLE.stat_attr}.note", "string")
    different = [(1, 0.5, "a"), (2, 0.5, "a"), (1, None, "a"), (1, float("nan"), "a"), (1, 0.5, None), (1, 0.5, "")]
    rows = [(f"p{port}", *each) for port in range(2) for each in (different + different[::2]) * 20]
    columns = dict(zip((PORT, COUNT, level, names), zip(*rows, strict=True), strict=True))
    store.write(make_rows(columns | {TIME: [NOON] * len(rows), ID_LOW: [0] * len(rows)}))
    finish(upkeep_of(store, tmp_path))
    assert sorted(map(repr, store.read(PORT, COUNT, level, names))) == sorted(set(map(repr, rows)))
