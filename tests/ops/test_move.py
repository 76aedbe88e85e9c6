"""`pbtwist move`, with real collectors and a real Cassandra."""

import json
import random
import re
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import pytest

from pbtwist.config.cassandra import CassandraSettings
from pbtwist.core.ids import ROW_BITS
from pbtwist.core.rows import ARRIVED, ID_LOW, KINDS, LATEST_TIME, TIME, Column, TableName
from pbtwist.query import layouts
from pbtwist.query.engine import Engine, Job, Limits
from pbtwist.series import shards
from pbtwist.series.blocks import Header
from testbed.cassandra import new_keyspace
from testbed.collector import Collector, free_port, http
from testbed.stores import cassandra_store, make_store, running_reactor
from testbed.vendor_messages import gnmi
from tests.query.support import plan_of
from tests.released.support import REROUTED_TABLE, Installation, differences, read, rounded, without
from tests.stores.support import HOUR, NAME, NOON, TABLE, N, Probed, make_rows, now
from tests.stores.test_compaction import bundles, finish, upkeep_of
from tests.support import proto

SCHEMA = """syntax = "proto3"; import "telemetry_options.proto";
message Port {
  string state = 1; uint32 number = 2 [(pbtwist.telemetry_options).is_key = true];
  uint64 octets = 3; uint32 packets = 4; optional double power = 5; repeated sint64 lanes = 6; bytes mac = 7;
}
message Router { string site = 1; string name = 2; repeated Port ports = 3; }"""
ROUTERS, PORTS, PERIOD = 6, 8, 600
PORT_TABLE, GNMI_TABLE = "Router.Router.ports", "gnmi.interfaces.interface.state"
GONE = range(40, 60)
"""The interface eth1 is deleted for these steps, and comes back with a far higher count."""


def time_of(step):
    return NOON + step * PERIOD * 1_000_000


def speed(router, port):
    return 1000 * (router + 1) + port


def report(collector, gnmi_port, steps):
    """Only the keys tell a port's series from its state, which flaps. `packets` wraps at 32 bits."""
    rng, reports, updates = random.Random(steps.start), [], []
    for step in steps:
        for router in range(ROUTERS):
            ports = [
                {
                    "state": rng.choice(["up", "down"]),
                    "number": port,
                    "octets": 2**63 + speed(router, port) * PERIOD * step,
                    "packets": (2**32 - 10**7 + 500 * PERIOD * step) % 2**32,
                    "power": rng.choice([None, -0.0, float("nan"), rng.random()]),
                    "lanes": [-port] * rng.randrange(3),
                    "mac": rng.randbytes(6),
                }
                for port in range(PORTS)
            ]
            fields = {"site": rng.choice(["oslo", "Ås"]), "name": f"r{router}", "ports": ports}
            reports.append(proto(SCHEMA).envelope("Router", fields, time_of(step)))
        for name in ("eth0", "eth1"):
            prefix, at = f"interfaces/interface[name={name}]", {"time": time_of(step) * 1000, "target": "r"}
            if name == "eth0" or step not in GONE:
                count = 7 * PERIOD * step + 10**9 * (name == "eth1" and step > GONE.start)
                updates.append(gnmi(f"{prefix}/state", {"in-octets": count}, **at))
            elif step == GONE.start:
                updates.append(gnmi("", {}, prefix, **at))
    collector.send_tcp(*reports)
    collector.send_tcp(*updates, port=gnmi_port)
    collector.settle(len(reports) + len(updates))


def answers(collector, steps):
    """Every table's description, all its rows of those steps, and their rates."""
    times = {"start_time": time_of(steps.start), "end_time": time_of(steps[-1])}
    listed = json.loads(http(f"{collector.api}/analytics/tables?with=columns")[1])
    found = {"tables": without(["href"], listed)}
    for table in listed:
        names = [column["name"] for column in table["columns"]]
        name = table["name"].removeprefix("StatTable.")
        found[name] = collector.query(name, *names, **times) + collector.query(name, "COUNT(*)", **times)
    found["rates"] = rounded(collector.query(PORT_TABLE, "T=7200", "name", "RATE(octets)", "RATE(packets)", **times))
    found["last"] = collector.query(PORT_TABLE, "name", "number", "LAST(octets)", "LAST(state)", **times)
    found["gnmi"] = rounded(collector.query(GNMI_TABLE, "T=3600", "name", "RATE(in_octets)", **times))
    return found


def move(collector, *flags):
    result = collector.cli("move", *collector.flags, *flags)
    assert (result.returncode, result.stderr) == (0, "")
    moved, present = re.match(r"Moved ([\d,]+) row.*?(?:had ([\d,]+) already)?$", result.stdout, re.M).groups("0")
    return int(moved.replace(",", "")), int(present.replace(",", ""))


def faulty_move(collector, faults, *flags):
    command = [sys.executable, Path(__file__).with_name("faulty_move.py"), faults, *collector.flags, *flags]
    return subprocess.run(list(map(str, command)), cwd=collector.folder, timeout=120, capture_output=True, text=True)


def refusal(collector, *flags):
    result = collector.cli("move", *collector.flags, *flags)
    assert result.returncode and "Traceback" not in result.stderr
    return result.stderr


def test_a_move_to_cassandra_gives_the_same_answers_through_kills_compaction_and_new_rows(start, cassandra):
    port, to_cassandra = free_port(), cassandra.flags()
    collector = start(config=f'[[listen]]\ntcp = {port}\nformat = "gnmi"\n[types.Router]\nkeys = ["name"]')

    report(collector, port, range(100))
    assert "no Cassandra is named" in refusal(collector)
    collector.stop()
    assert faulty_move(collector, "4:SIGKILL", *to_cassandra).returncode == -9

    collector.start()  # It has yet to open its store.
    assert "a collector is using the embedded store" in refusal(collector, *to_cassandra, "--delete")
    report(collector, port, range(100, 200))
    assert collector.cli("compact").stdout.startswith("Rewrote")
    collector.stop()
    assert faulty_move(collector, "5:SIGTERM", *to_cassandra).stderr.strip() == "Aborted!"

    collector.start()
    report(collector, port, range(200, 210))
    before = answers(collector, range(210))
    collector.stop()

    collector.flags += to_cassandra
    collector.start()
    report(collector, port, range(210, 220))
    collector.cli("compact").check_returncode()
    assert "pbtwist move" in collector.log
    total = 210 * (ROUTERS + ROUTERS * PORTS + 2) - len(GONE) + 1
    moved, present = move(collector, "--delete")
    assert moved > 1000 < present and moved + present == total
    assert not [path.name for path in collector.data_dir.iterdir() if path.name.startswith(("rows", "move"))]
    assert "stranded" not in collector.cli("top", "-n", 1, "--interval", 0.1).stdout

    for _ in ("as moved", "compacted"):
        after = answers(collector, range(210))
        assert after.keys() == before.keys()
        assert {name: differences(after[name], own) for name, own in before.items()} == {name: {} for name in before}
        totals = collector.query(PORT_TABLE, "name", "number", "COUNT(*)", "INCREASE(octets)", "INCREASE(packets)")
        assert sorted(tuple(row.values()) for row in totals) == [
            (f"r{router}", port, 220, speed(router, port) * PERIOD * 219, 500 * PERIOD * 219)
            for router in range(ROUTERS)
            for port in range(PORTS)
        ]
        increases = sorted(tuple(row.values()) for row in collector.query(GNMI_TABLE, "name", "INCREASE(in_octets)"))
        assert increases == [("eth0", 7 * PERIOD * 219), ("eth1", 7 * PERIOD * (219 - len(GONE) - 1))]
        collector.cli("compact").check_returncode()


def test_a_released_folder_moves_to_cassandra(tmp_path, kafka, cassandra):
    """c62dc7a was killed between a write and its confirmation, so some messages are in both journal and store."""
    collector, expected = Installation.from_fixture(tmp_path, kafka), read("embedded-answers")
    collector.flags += cassandra.flags()
    assert "Start the collector with Cassandra" in refusal(collector)
    with collector:
        collector.drain()
        assert all(move(collector))
        assert collector.tables().keys() == expected["tables"].keys()
        for name, found in collector.rows(expected["tables"]).items():
            found = without(["UUID"], found) if name == REROUTED_TABLE else found
            assert not differences(found, expected["rows"][name]), name
        for name, found in collector.aggregates().items():
            assert not differences(found, expected["aggregates"][name]), name


@pytest.fixture(scope="module")
def shared(cassandra):
    """Making a keyspace takes longer than most of these tests do."""
    settings = CassandraSettings(hosts=(cassandra.address,), keyspace=new_keyspace())
    with running_reactor() as reactor:
        destination = Probed(reactor, cassandra_store(reactor, settings)).open()
        yield reactor, settings.keyspace, destination
        destination.close()


@pytest.fixture
def stores(tmp_path, cassandra, shared):
    """It gives a collector that is never started, its embedded store, and the empty keyspace that its flags name."""
    reactor, keyspace, destination = shared
    for table in destination.tables():
        destination.drop(table.name)
    collector = Collector(tmp_path, *cassandra.flags(keyspace))
    collector.data_dir.mkdir()
    return collector, Probed(reactor, make_store(reactor, data_dir=collector.data_dir)).open(), destination


def test_retention_on_cassandra_counts_from_the_first_arrival(stores, cassandra):
    collector, embedded, destination = stores
    arrivals, short = [now() - hours * HOUR for hours in (50, 40, 20, 1)], TableName("S", "S")
    embedded.write(make_rows({N: range(4), ARRIVED: arrivals}))
    embedded.write(make_rows({ARRIVED: arrivals}, batch=2, table=short))
    embedded.close()
    collector.config_file.write_text('retention = "48h"\n[types.S]\nretention = "10h"')
    said = collector.cli("move", *collector.flags).stdout
    assert "Moved 4 rows of 2 tables" in said and "Left out 4 rows" in said
    assert destination.read(N, ARRIVED) == list(enumerate(arrivals))[1:]
    with cassandra.session() as session:
        found = session.execute(f"SELECT stat_name, TTL(data) FROM {collector.flags[-1]}.segments")
        assert sorted((name, round(ttl / 3600)) for name, ttl in found) == [("M", 8), ("M", 28), ("M", 47), ("S", 9)]


def test_rows_that_a_misspelt_name_was_to_keep_are_not_left_out(stores):
    collector, embedded, destination = stores
    embedded.write(make_rows({N: [1], ARRIVED: [now() - 50 * HOUR]}, table=(table := TableName("Router", "Router"))))
    embedded.close()
    collector.config_file.write_text('retention = "48h"\n[types.Ruoter]\nretention = "forever"')
    result = collector.cli("move", "--delete", *collector.flags)
    assert result.returncode and "seems meant for StatTable.Router.Router" in result.stderr
    collector.config_file.write_text('retention = "48h"\n[types.Router]\nretention = "forever"')
    assert move(collector) == (1, 0)
    assert destination.read(N, table=table) == [1]


def test_newer_flags_on_cassandra_stay(stores):
    collector, embedded, destination = stores
    embedded.write(make_rows({NAME: ["old"], N: [1], TIME: [NOON]}))
    embedded.close()
    destination.write(make_rows({(plain := Column(NAME.name, NAME.kind)): ["new"], N: [2], TIME: [NOON + 1]}))
    assert move(collector) == (1, 0)
    assert sorted(destination.read(plain)) == ["new", "old"]
    assert plain in destination.columns(TABLE)


def test_a_damaged_file_keeps_no_other_from_cassandra_and_nothing_is_deleted(stores):
    collector, embedded, destination = stores
    for batch in (1, 2):
        embedded.write(make_rows({N: [batch] * 40_000}, batch))
    embedded.close()
    damaged, other = sorted(collector.data_dir.glob("rows/*/*"))
    damaged.write_bytes(b"rot")
    said = refusal(collector, "--delete")
    assert "40,000 rows of StatTable.M.M can't be read" in said and str(damaged) in said
    assert destination.read(N) == [2] * 40_000
    assert other.exists()


def test_a_write_to_cassandra_is_made_again_after_a_timeout_and_taken_back_after_a_refusal(stores):
    collector, embedded, destination = stores
    rng = random.Random(1)
    times = [NOON + n * HOUR // 100 if n % 10 else rng.randrange(1, LATEST_TIME) for n in range(4000)]
    embedded.write(make_rows({N: range(4000), TIME: times}))
    embedded.close()
    assert faulty_move(collector, "1:SIGKILL").returncode == -9
    result = faulty_move(collector, "1:refuse,3:time-out,5:refuse", "--delete")  # The first is the one that was cut.
    assert result.returncode == 1 and "1,000 rows of StatTable.M.M were refused: a guardrail" in result.stderr
    assert destination.read(N) == [*range(2000), *range(3000, 4000)]
    assert move(collector) == (1000, 3000)
    assert destination.read(N) == list(range(4000))


def rates(store, folder):
    engine = Engine(store.series, folder, Limits(threads=1))
    plan = plan_of(engine, "name", "INCREASE(n)", table="M", start_time=0, end_time=2**57)
    with engine.answer(plan, layouts.contrail(plan), Job()) as file:
        file.seek(0)
        return {row["name"]: row["INCREASE(n)"] for row in json.load(file)["value"]}


@pytest.mark.parametrize("is_compacted", [False, True], ids=["raw", "in shards"])
def test_entries_that_tie_keep_their_rates_on_cassandra(stores, tmp_path, monkeypatch, is_compacted):
    """Only their order in a message tells them apart, so a message must not be cut between two writes."""
    collector, embedded, destination = stores
    monkeypatch.setattr(shards, "SHARD_ENTRIES", 4)
    rng, arrived = random.Random(2), now() // HOUR * HOUR
    rows = [(step, port, entry) for step in range(120) for port in range(7) for entry in range(3)]
    columns = {
        NAME: [f"p{port}" for _, port, _ in rows],
        N: [10 ** (6 - entry) + step * 10**entry * (port + 1) for step, port, entry in rows],
        Column("M.noise", "bytes"): [rng.randbytes(3000) for _ in rows],  # So each write has a partition of its own.
        TIME: [NOON + step * 10**7 for step, _, _ in rows],
        ARRIVED: [arrived + step for step, _, _ in rows],
        ID_LOW: [step << ROW_BITS | 3 * port + entry for step, port, entry in rows],
    }
    embedded.write(make_rows(columns))
    if is_compacted:
        finish(upkeep_of(embedded, tmp_path))
        assert [Header.parse(each.header).bits > 0 for each in bundles(embedded)] == [True]
    assert rates(embedded, tmp_path) == (truth := {f"p{port}": 119 * 111 * (port + 1) for port in range(7)})
    embedded.close()
    faulty_move(collector, "").check_returncode()
    assert rates(destination, tmp_path) == truth
    assert destination.read(N) == columns[N]


ODD_VALUES = {
    "string": ["", "null", "a\0\u2028\U0001f600"],
    "bytes": [b"", b"\x9e\xe9e", b"\0"],
    "bool": [True, False],
    "int": [-(2**63), 0],
    "uint": [2**64 - 1, 0],
    "double": [float("nan"), -0.0, float("-inf"), 5e-324, 0.1],
    "decimal": [Decimal("-315576000000.999999999"), Decimal(0)],
}


def test_rows_on_cassandra_are_known_by_their_values_too(stores):
    """A producer in Kafka may give many records one id and one time."""
    collector, embedded, destination = stores
    rng, arrived = random.Random(3), now()

    def value(kind):
        if kind.endswith("[]"):
            return rng.choice([None, rng.choices(ODD_VALUES[kind[:-2]], k=rng.randrange(3))])
        return rng.choice([None, *ODD_VALUES[kind]])

    columns = {Column(f"M.{n}", kind): [value(kind) for _ in range(200)] for n, kind in enumerate(KINDS)}
    rows = make_rows(columns | {N: range(200), TIME: [NOON] * 200, ARRIVED: [arrived] * 200, ID_LOW: [0] * 200})
    embedded.write(rows)
    before = sorted(map(repr, embedded.read(N, *columns)))
    embedded.close()
    destination.write(rows.filter(rows.columns[N].to_numpy() < 150))
    assert move(collector, "--delete") == (50, 150)
    assert sorted(map(repr, destination.read(N, *columns))) == before


def test_nothing_is_deleted_or_doubled_if_cassandra_forgets_what_it_has_confirmed(stores):
    """A node that is killed loses the last seconds of its commit log, which may end in the middle of a write."""
    collector, embedded, destination = stores
    embedded.write(make_rows({N: range(2000), TIME: [NOON + n // 1000 * 24 * HOUR + n * 10**7 for n in range(2000)]}))
    embedded.close()
    result = faulty_move(collector, "2:forget", "--delete")
    assert result.returncode == 1 and re.search(r"Cassandra lacks \d+ rows", result.stderr)
    assert 0 < move(collector, "--delete")[0] < 1000
    assert destination.read(N) == list(range(2000))
