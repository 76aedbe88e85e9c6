"""Rare turns of a round, in this process and on a Clock."""

import sqlite3
from contextlib import closing
from functools import partial

import pytest
from twisted.logger import capturedLogs, formatEvent

from pbtwist.core.rows import Column, TableName
from pbtwist.decoding import limits
from pbtwist.stores.contract import Scan
from pbtwist.stores.embedded.store import EmbeddedStore
from testbed.stores import scanned
from tests.sinks.simulation import Life, SegmentStore
from tests.support import proto

SENDER = "192.0.2.1"


def stats(field, value, schema=True, text=""):
    source = f'syntax = "proto3"; message Stats {{ uint32 {field} = 1; string text = 2; }}'
    return proto(source).envelope("Stats", {field: value, "text": text}, schema=schema)


def send(life, *frames):
    inlet = life.inlet("envelope")
    inlet.add(life.feed(inlet), list(frames), 0, SENDER)
    life.wait(inlet.flush())


def stored(life, field):
    scan = Scan(TableName("Stats", "Stats"), [Column(f"Stats.{field}", "uint")])
    return sorted(value for batch in scanned(life.store, scan) for value in batch.column(0).to_pylist() if value)


def reasons(life):
    return [each.reason for _, _, each in life.wait(life.journal.rejects({}))]


def crash_after_the_write(life, when):
    if when == "after" and life.store._database and stored(life, "errors"):
        life.crash()


def test_a_round_that_was_stored_keeps_its_rejects_and_schemas_if_its_replay_keeps_failing(tmp_path):
    life = Life(tmp_path / "0", EmbeddedStore, crash_after_the_write)
    send(life, stats("errors", 1), b"\xff")
    life.drain()
    assert life.crashed

    life = Life(life.end(), EmbeddedStore)
    life.rows._replay = lambda *_: (1 / 0 for _ in "x")
    life.drain()
    send(life, stats("errors", 2, schema=False))
    life.drain()
    assert (stored(life, "errors"), reasons(life)) == ([1, 2], ["malformed"])


def test_a_replay_does_not_learn_a_schema_that_the_first_pass_had_no_budget_for(tmp_path):
    life = Life(tmp_path / "0", EmbeddedStore, crash_after_the_write)
    life.rows.schemas.compiler._spent[SENDER] = [limits.SENDER_SCHEMAS - 1]
    send(life, stats("errors", 1), stats("other", 2), stats("errors", 3, schema=False))
    life.drain()
    assert life.crashed

    life = Life(life.end(), EmbeddedStore)
    life.drain()
    send(life, stats("errors", 4, schema=False))
    life.drain()
    assert (stored(life, "errors"), reasons(life)) == ([1, 3, 4], ["too_many_schemas"])


def test_a_message_that_is_set_aside_still_gives_its_schema_to_the_next(tmp_path):
    life = Life(tmp_path / "0", partial(SegmentStore, segments={}))
    send(life, stats("errors", 1), stats("requests", 2, text="bad for the store"), stats("requests", 3, schema=False))
    life.drain()
    assert (stored(life, "errors"), stored(life, "requests"), reasons(life)) == ([1], [3], ["store"])


def test_a_begun_batch_that_is_found_damaged_has_no_say_in_the_next(tmp_path):
    life = Life(tmp_path / "0", EmbeddedStore, crash_after_the_write)
    send(life, stats("errors", 1))
    life.drain()
    with closing(sqlite3.connect((folder := life.end()) / "journal.sqlite")) as db, db:
        db.execute("UPDATE batches SET frames = x'00010203040506070809101112131415'")

    life = Life(folder, EmbeddedStore)
    with capturedLogs() as events:
        send(life, stats("errors", 2), b"\xff")
        life.drain()
    assert (stored(life, "errors"), reasons(life)) == ([1, 2], ["malformed"])
    assert not [event for event in events if "went wrong" in formatEvent(event)]


@pytest.mark.parametrize("error", [OSError(5, "Input/output error"), MemoryError()])
def test_a_journal_that_cannot_be_read_is_trouble_until_a_round_is_delivered(tmp_path, error):
    def fail(*_):
        raise error

    life = Life(tmp_path / "0", partial(SegmentStore, segments={}))
    read, life.journal._db.read = life.journal._db.read, fail
    with capturedLogs() as events:
        send(life, stats("errors", 1))
        life.run(30)
        assert life.rows.trouble
        life.journal._db.read = read
        life.drain()
    assert ["held up" in formatEvent(event) for event in events] == [True, False]
    assert (stored(life, "errors"), life.rows.trouble) == ([1], None)
