"""Make the fixtures in c62dc7a/ with collectors of that commit, and record what that commit answers about them.

    python -m tests.released.make OLD_CLONE/.venv/bin

It needs Java and Maven, for Cassandra and Kafka. It fails unless the answers agree with what was sent. Ids and times
of arrival differ each time, so run it only to add a case, and never to make a failing test pass.
"""

import io
import json
import lzma
import os
import re
import socket
import tarfile
import tempfile
import time
from collections import defaultdict
from itertools import groupby
from pathlib import Path

import click
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

from pbtwist import ves
from testbed.cassandra import Cassandra
from testbed.collector import http, wait_for
from testbed.kafka import Kafka
from tests.released import keyspaces
from tests.released.support import (
    AGGREGATES,
    FIXTURES,
    HERE,
    REROUTED_ROUTE,
    REROUTED_TABLE,
    Installation,
    added,
    differences,
    rounded,
    text,
    without,
)
from tests.released.traffic import Traffic

KEYSPACE = "released"
NEVER_JOURNALLED = ("truncated", "invalid", "routing")


class History:
    """Five runs of a collector on one folder, and the truth about what they were sent."""

    def __init__(self, collector):
        self.collector = collector
        self.traffic = Traffic()
        self.began = time.time_ns() // 1000
        self.sent = []
        self.published = []
        collector.launcher = ["python", str(HERE / "run_held.py"), *collector.launcher[1:]]

    def play(self):
        collector, traffic, embedded = self.collector, self.traffic, bool(self.collector.kafka)

        # The first run fills Parquet files. Only it and the second stop cleanly, and deliver all that they accept.
        collector.config_file.write_text(collector.settings(fan=False))
        with self.start("to-files"):
            self.send(traffic.scratch())
            collector.drain()
            assert http(f"{collector.api}/analytics/table/StatTable.lab.Scratch.lab.Scratch", method="DELETE")[0] == 200
            self.sent.clear()
            self.send(traffic.routers(90 if embedded else 40), traffic.stats("web", "proxy", "cache", described=True))
            collector.drain()
            self.send(self.mixture(), traffic.late(), traffic.malformed(), traffic.hopeless())
            self.send(traffic.unrouted_fan(), traffic.unrouted_fan())
            self.send(traffic.heartbeat(3000, "kafka") if embedded else traffic.capture())
            self.finish()

        # The second leaves recent rows.
        collector.config_file.write_text(collector.settings())
        with self.start():
            self.send(self.mixture())
            collector.drain()
            self.send(traffic.routers(2))
            self.finish()
        self.published = [each for each in self.sent if not each.reason]

        # The third only accepts. One schema is sent here for the first time, so the journal has no note of it.
        with self.start("hold"):
            self.send(self.mixture(), traffic.late(), traffic.stats("mail", described=True), traffic.routers(1))

        # The fourth stores the third's batches and its own first ones, and is killed before it confirms them.
        with self.start("hold"):
            self.send(self.mixture(), traffic.malformed(), traffic.stats("mail", described=False))
            (collector.folder / "release-store").touch()
            wait_for((collector.folder / "committed").exists, "the store to commit")
            committed = list(self.sent)
            self.send(self.mixture(), traffic.late())
            oldest = min(each["id"] for each in collector.get("rejects") if each["reason"] == "routing")
            collector.run_rejects("--id", oldest, "--retry")

        # The store has nothing of the fifth.
        with self.start("hold"):
            self.send(self.mixture(), traffic.stats("mail", described=False), traffic.capture() if embedded else [])
            wait_for(lambda: http(f"{collector.api}/analytics/tables")[0] == 200, "the store")
            self.check_rows(collector.rows(collector.tables()), [each for each in committed if not each.reason])
            self.kept_rejects = [each["id"] for each in collector.get("rejects")]
            backlogs = collector.backlogs()
        assert backlogs["ves"] == 1
        next(each for each in self.sent if each.reason == "routing").reason = ""
        click.echo(f"The backlogs are {backlogs}")

    def mixture(self):
        traffic = self.traffic
        return [
            *traffic.routers(2, described=False),
            *traffic.stats("web", "proxy", "cache", described=False),
            *traffic.extremes(),
            *traffic.probes(),
            *traffic.perf3gpp(),
            *traffic.perf3gpp(),
            *traffic.power(),
            *(traffic.heartbeat() if self.collector.kafka else []),
        ]

    def start(self, *switches):
        for name in ("to-files", "hold", "release-store", "committed"):
            (self.collector.folder / name).unlink(missing_ok=True)
        for name in switches:
            (self.collector.folder / name).touch()
        return self.collector

    def finish(self):
        self.collector.drain()
        assert self.collector.stop() in (0, -15)

    def send(self, *groups):
        """Send the messages for each port together, and wait until the journal has synced them."""
        collector = self.collector

        def synced():
            refused = sum(each["reason"] in NEVER_JOURNALLED for each in collector.get("rejects"))
            return sum(collector.by_sink("pbtwist_sink_accepted_total").values()) + refused

        def entries(sent):
            if sent.port != "ves_port" or sent.reason in NEVER_JOURNALLED:
                return 1
            return bool(sent.rows) + (sent.route in collector.topics)

        for port, together in groupby((sent for group in groups for sent in group), lambda sent: sent.port):
            goal, frames = synced(), defaultdict(bytes)
            for sent in together:
                self.sent.append(sent)
                goal += entries(sent)
                frames[sent.sender] += sent.frame
            for sender, data in frames.items():
                with collector.connect(getattr(collector, port), sender) as connection:
                    connection.sendall(data)
            wait_for(lambda goal=goal: synced() == goal, lambda: f"the journal:\n{collector.log}")

    def check_rows(self, found, sent):
        rows = [(name, row) for name in found for row in found[name]]
        assert len({row["UUID"] for _, row in rows}) == len(rows)
        arrivals = range(self.began, time.time_ns() // 1000)
        plain = [(name, *without(["UUID", "T"] if row["T"] in arrivals else ["UUID"], [row])) for name, row in rows]
        agree(plain, [row for each in sent for row in each.rows])

    def check_records(self, found, sent):
        for route, records in found.items():
            events = [each.data for each in sent if each.route == route and each not in self.published]
            keys = [ves.decode(event).commonEventHeader.SerializeToString() for event in events]
            expected = [{"key": text(key), "value": text(event)} for key, event in zip(keys, events, strict=True)]
            agree(without(["id"], records), expected)
            assert len({record["id"] for record in records}) == len(records)

    def check_rejects(self, found, sent):
        expected = [[each.reason, each.sender, text(each.data)] for each in sent]
        agree([[each["reason"], each["sender"], each["data"]] for each in found], expected)

    def record(self, copy):
        """Return the answers of a copy, having checked each against what was sent."""
        with copy:
            copy.drain()
            tables = copy.tables()
            answers = {
                "tables": tables,
                "rows": copy.rows(tables),
                "aggregates": copy.aggregates(),
                "senders": copy.senders(),
                "rejects": copy.rejects(),
                "kept_rejects": self.kept_rejects,
                "records": copy.records(),
            }
            accepted = [each for each in self.sent if not each.reason]
            self.check_rows(answers["rows"], accepted)
            self.check_records(answers["records"], accepted)
            self.check_rejects(answers["rejects"], [each for each in self.sent if each.reason])
            assert answers["senders"].keys() == {each.sender for each in self.sent}
            for name, question in AGGREGATES.items():
                agree(answers["aggregates"][name], aggregate(accepted, *question))

            copy.retry_with_late_schema()
            new = self.traffic.stats("web", "proxy", "cache", "mail", described=False)
            for each in new:
                copy.send_and_store(each.sender, each.data)
            tables = copy.tables()
            rows, records, rejects = copy.rows(tables), copy.records(), copy.rejects()
            mended = [each for each in self.sent if each.rows or each.route]
            self.check_rows(rows, mended + new)
            self.check_records(records, mended)
            self.check_rejects(rejects, [each for each in self.sent if each not in mended])

        answers["new_messages"] = [[each.sender, text(each.data)] for each in new]
        answers["afterwards"] = {
            "tables": tables,
            "added_rows": {
                name: without(["UUID"], added(rows[name], answers["rows"].get(name, []), "UUID")) for name in rows
            },
            "records": {route: without(["id"], each) for route, each in records.items()},
            "rejects": without(["id", "detail"], rejects),
        }
        answers["rows"][REROUTED_TABLE] = without(["UUID"], answers["rows"][REROUTED_TABLE])
        if copy.kafka:
            answers["records"][REROUTED_ROUTE] = without(["id"], answers["records"][REROUTED_ROUTE])
        return answers


def agree(found, expected):
    if wrong := differences(found, expected):
        raise click.ClickException(f"c62dc7a's answer is not what was sent: {json.dumps(wrong, indent=2)}")


def aggregate(sent, table, select, where):
    """Answer one of AGGREGATES in plain Python. Where a rate is asked for, each group is one series."""
    groups = defaultdict(list)
    tags = [name for name in select if "(" not in name]
    for name, whole in (row for each in sent for row in each.rows):
        row = {column.rpartition(".")[2]: value for column, value in whole.items()}
        if name == f"StatTable.{table}" and all(row[term["name"]] == term["value"] for term in where):
            row["T=3600"] = row.get("T", 0) // 3_600_000_000 * 3_600_000_000
            groups[tuple(row[tag] for tag in tags)].append(row)
    functions = {
        "COUNT": lambda values, rows: len(rows),
        "MIN": lambda values, rows: min(values),
        "MAX": lambda values, rows: max(values),
        "SUM": lambda values, rows: sum(values),
        "AVG": lambda values, rows: sum(values) / len(values),
        "INCREASE": lambda values, rows: values[-1] - values[0],
        "RATE": lambda values, rows: (values[-1] - values[0]) / ((rows[-1]["T"] - rows[0]["T"]) / 1e6),
    }
    answer = []
    for key, rows in groups.items():
        answer.append(entry := {tag.removesuffix("3600"): value for tag, value in zip(tags, key, strict=True)})
        for field in select[len(tags) :]:
            function, column = field.removesuffix(")").split("(")
            entry[field] = functions[function]([row[column] for row in rows if column in row], rows)
    return rounded(answer)


def save(name, data):
    """Nothing that is kept may name the machine that made it."""
    private = [tempfile.gettempdir() + "/", str(HERE.parent.parent), f"{Path.home()}/", socket.gethostname()]
    for word in private:
        assert len(word) < 5 or word.encode() not in data, f"{name} holds {word}"
    (FIXTURES / f"{name}.xz").write_bytes(lzma.compress(data, preset=9))


def save_json(name, value):
    save(f"{name}.json", json.dumps(value).encode())


def save_folder(name, folder):
    """Keep the files as the kill left them, with their write-ahead logs, but with no owners or dates."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        for path in sorted(filter(Path.is_file, folder.rglob("*"))):
            member = tarfile.TarInfo(str(path.relative_to(folder)))
            member.size, member.mode = path.stat().st_size, 0o600
            archive.addfile(member, io.BytesIO(path.read_bytes()))
    save(f"{name}-folder.tar", packed.getvalue())


def save_keyspace(collector, cassandra):
    """Keep the DDL that c62dc7a prints, having checked that it and the rows rebuild what c62dc7a made."""
    settings = collector.folder / "ddl.toml"
    settings.write_text('[cassandra]\nlocal_dc = "datacenter1"\nreplication = 1\n')
    printed = collector.cli("check", "--config", settings, *cassandra.flags(KEYSPACE), "--print-cql")
    printed.check_returncode()
    ddl = [statement.strip() for statement in printed.stdout.split(";\n") if statement.strip()]
    with cassandra.session() as session:

        def described(keyspace):
            statements = (row.create_statement for row in session.execute(f"DESCRIBE KEYSPACE {keyspace}"))
            return [re.sub(rf"\b{keyspace}\b", "", statement) for statement in statements]

        tables = keyspaces.dump_rows(session, KEYSPACE)
        dump = json.loads(json.dumps({"keyspace": KEYSPACE, "ddl": ddl, "tables": tables}))
        copy = keyspaces.load(cassandra, dump)
        assert described(copy) == described(KEYSPACE)
        assert keyspaces.dump_rows(session, copy) == tables
    assert all(table["rows"] for table in tables.values())
    save_json("keyspace", dump)


def limit_records(kafka, topic, size):
    admin = kafka.admin()
    limit = ConfigEntry("max.message.bytes", str(size), incremental_operation=AlterConfigOpType.SET)
    for future in admin.incremental_alter_configs(
        [ConfigResource("topic", topic, incremental_configs=[limit])]
    ).values():
        future.result(60)


@click.command(help=__doc__)
@click.argument("old_bin", type=click.Path(exists=True, file_okay=False, path_type=Path))
def main(old_bin):
    os.environ.pop("PYTHONPATH", None)  # With it, the old commands could import this checkout.

    def old(collector):
        collector.bin = old_bin.absolute()
        return collector

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with Kafka(folder / "kafka") as kafka:
            collector = old(Installation(folder / "embedded", kafka))
            limit_records(kafka, collector.topics["ves-3gpp-heartbeat"], 2000)
            (history := History(collector)).play()
            assert len(list(collector.data_dir.glob("journal.sqlite-batches/*"))) == 1
            assert len(list(collector.data_dir.glob("rows/*/*"))) > 9
            save_folder("embedded", collector.data_dir)
            save_json("embedded-answers", history.record(old(Installation.from_fixture(folder / "copy", kafka))))
        with Cassandra(folder / "node") as cassandra:
            collector = old(Installation(folder / "cassandra", cassandra=cassandra, keyspace=KEYSPACE))
            (history := History(collector)).play()
            save_folder("cassandra", collector.data_dir)
            save_keyspace(collector, cassandra)
            copy = old(Installation.from_fixture(folder / "cassandra-copy", cassandra=cassandra))
            save_json("cassandra-answers", history.record(copy))


if __name__ == "__main__":
    main()
