"""What commit c62dc7a wrote must open, and give the answers that c62dc7a gives.

That is journal 1, embedded store 1 and keyspace 1. `History.play` in make.py says what the fixtures hold. A later
version may add columns to a table and keys to an answer, but all that was recorded must stay as it is.
"""

import base64
import re
import signal

import pytest

from tests.released.support import HERE, REROUTED_TABLE, Installation, added, differences, read, without

KILL_POINTS = {"embedded": (2, 3, 5, 8, 13), "cassandra": (3,)}
"""Both stores have the same journal, so one of them takes most of the kills."""


@pytest.fixture(params=["embedded", "cassandra"])
def store(request):
    return request.param


@pytest.fixture
def expected(store):
    return read(f"{store}-answers")


@pytest.fixture
def collector(store, tmp_path, kafka, cassandra):
    """A collector on a new copy of the fixture, which has not been started yet."""
    return Installation.from_fixture(tmp_path, **{"kafka": kafka} if store == "embedded" else {"cassandra": cassandra})


def narrowed(found, recorded):
    """Leave out the keys that were not recorded."""
    keys = {key for item in recorded for key in item}
    return [{key: value for key, value in item.items() if key in keys or not keys} for item in found]


def check_tables(collector, expected):
    tables = collector.tables()
    assert tables.keys() == expected.keys()
    for name, table in expected.items():
        names = [column["name"] for column in table["columns"]]
        columns = narrowed([each for each in tables[name]["columns"] if each["name"] in names], table["columns"])
        assert narrowed([tables[name] | {"columns": columns}], [table]) == [table]


def check_store(collector, expected):
    """Return the rows, which include the ids that could not be recorded."""
    check_tables(collector, expected["tables"])
    rows = collector.rows(expected["tables"])
    for name, recorded in expected["rows"].items():
        found = without(["UUID"], rows[name]) if name == REROUTED_TABLE else rows[name]
        assert not differences(found, recorded), name
    for name, found in collector.aggregates().items():
        assert not differences(found, expected["aggregates"][name]), name
    assert collector.senders() == expected["senders"]
    return rows


def check_rejects(found, expected):
    """Those that the backlog gives are made by the current code, which may number and word them as it likes."""
    recorded, kept = expected["rejects"], expected["kept_rejects"]
    found = narrowed(found, recorded)
    assert [each for each in found if each["id"] in kept] == [each for each in recorded if each["id"] in kept]
    assert not differences(without(["id", "detail"], found), without(["id", "detail"], recorded))


def check_records(found, recorded):
    assert {route: narrowed(records, recorded[route]) for route, records in found.items()} == recorded


def test_a_released_folder_gives_the_same_answers_on_each_start_and_goes_on_working(collector, expected):
    with collector:
        collector.drain()
        rows, records, rejects = check_store(collector, expected), collector.records(), collector.get("rejects")
        check_records(records, expected["records"])
        check_rejects(collector.rejects(), expected)
        collector.stop()

    with collector:
        collector.drain()
        assert check_store(collector, expected)[REROUTED_TABLE] == rows[REROUTED_TABLE]
        assert collector.records() == records
        assert collector.get("rejects") == rejects

        collector.retry_with_late_schema()
        for sender, envelope in expected["new_messages"]:  # These need the schemas that c62dc7a remembered.
            collector.send_and_store(sender, base64.b64decode(envelope))
        afterwards = expected["afterwards"]
        check_tables(collector, afterwards["tables"])
        for name, found in collector.rows(afterwards["tables"]).items():
            earlier = rows.get(name, [])
            new = added(found, earlier, "UUID")
            assert not differences(without(["UUID"], new), afterwards["added_rows"][name]), name
            assert not differences(found, earlier + new), name
        check_records(collector.records(), afterwards["records"])
        assert not differences(narrowed(collector.rejects(), afterwards["rejects"]), afterwards["rejects"])


def test_compaction_converts_released_rows_and_changes_no_answer(collector, expected):
    with collector:
        collector.drain()
        rows = check_store(collector, expected)
        assert collector.cli("compact").stdout.startswith("Rewrote ")
        compacted = check_store(collector, expected)
        assert not any(differences(compacted[name], own) for name, own in rows.items())


def test_a_schema_that_is_added_with_the_upgrade_loses_and_doubles_nothing(collector, expected):
    """c62dc7a refused a message for want of it, stored its neighbours, and was killed before it confirmed."""
    collector.config_file.write_text(collector.settings(("known", "late")))
    with collector:
        collector.drain()
        collector.retry_with_late_schema()
        for sender, envelope in expected["new_messages"]:
            collector.send_and_store(sender, base64.b64decode(envelope))
        afterwards = expected["afterwards"]
        for name, found in collector.rows(afterwards["tables"]).items():
            recorded = [*expected["rows"].get(name, []), *afterwards["added_rows"][name]]
            assert not differences(without(["UUID"], found), without(["UUID"], recorded)), name


def start_and_be_killed(collector, point):
    """Return the statements from the first change to the one that the kill prevented."""
    launcher = collector.launcher
    collector.launcher, collector.env = ["python", str(HERE / "run_killed.py"), *launcher[1:]], {"KILL_AT": str(point)}
    collector.spawn()
    collector.launcher, collector.env = launcher, {}
    try:
        assert collector.process.wait(60) == -signal.SIGKILL, collector.log
    finally:
        collector.kill()
    return (collector.folder / "statements").read_text().splitlines()


def test_kills_during_the_migration_change_no_answer(collector, expected, store):
    for point in (*KILL_POINTS[store], 10**9):
        if (statements := start_and_be_killed(collector, point))[-1] == "COMMIT":
            break
    assert statements[-1] == "COMMIT"
    # Where the format needs no migration, the kills above fell in the first ordinary transaction.
    if any(re.match("CREATE|ALTER|DROP|PRAGMA USER_VERSION", each) for each in statements):
        assert start_and_be_killed(collector, "after")[:-1] == statements

    with collector:
        collector.drain()
        check_store(collector, expected)
        check_rejects(collector.rejects(), expected)
        # A record that was published before a kill may come again, but only under the same id.
        once = {
            route: list({tuple(record.values()): record for record in records}.values())
            for route, records in collector.records().items()
        }
        check_records(once, expected["records"])
