"""Opening a copy of a fixture, and asking it questions. `make.py` and the tests do both in the same way."""

import base64
import json
import lzma
import subprocess
import tarfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from testbed.collector import Collector, free_port, http, wait_for
from tests.released import keyspaces

HERE = Path(__file__).parent
FIXTURES = HERE / "c62dc7a"
ROUTES = ("perf3gpp", "ves-3gpp-heartbeat", "fan")

REROUTED_TABLE, REROUTED_ROUTE = "StatTable.acme.Fan.acme.Fan", "fan"
"""An event that waits to be rerouted gets its id only when a copy is opened, so the ids of these are not recorded."""

ROUTERS, PORTS, QUEUES = (f"lab.Router.lab.Router{path}" for path in ("", ".ports", ".ports.queues"))
AGGREGATES = {
    "processors": (ROUTERS, ["site", "COUNT(*)", "MIN(cpu_percent)", "MAX(cpu_percent)", "AVG(cpu_percent)"], []),
    "hours": (PORTS, ["T=3600", "COUNT(*)", "SUM(in_octets)"], []),
    "port rates": (PORTS, ["name", "port", "RATE(in_octets)", "INCREASE(in_octets)"], []),
    "queue rates": (QUEUES, ["name", "port", "queue", "RATE(drops)", "INCREASE(drops)"], []),
    "by tag": (QUEUES, ["queue", "COUNT(*)", "MAX(drops)"], [{"name": "name", "op": 1, "value": "osl-edge1"}]),
    "wide sums": ("lab.Extremes.lab.Extremes", ["SUM(unsigned)", "MIN(signed)", "MAX(signed)"], []),
    "measurements": ("perf3gpp.perf3gpp", ["measType", "COUNT(*)", "MAX(value)"], []),
}


def read(name):
    return json.loads(lzma.decompress((FIXTURES / f"{name}.json.xz").read_bytes()))


def text(data):
    return base64.b64encode(data).decode()


def differences(found, expected):
    """Return a few of the items that only one list has. As JSON text, 1 differs from 1.0, and 0.0 from -0.0."""
    found, expected = (Counter(json.dumps(item, sort_keys=True) for item in each) for each in (found, expected))
    sides = {"unexpected": found - expected, "missing": expected - found}
    return {f"{side.total()} {name}": [item[:600] for item in list(side)[:3]] for name, side in sides.items() if side}


def without(keys, items):
    return [{key: value for key, value in item.items() if key not in keys} for item in items]


def added(items, earlier, key):
    known = {item[key] for item in earlier}
    return [item for item in items if item[key] not in known]


def rounded(rows):
    """The last digits of a mean or a rate may depend on the order in which rows are read."""
    return [
        {key: float(f"{value:.12g}") if isinstance(value, float) else value for key, value in row.items()}
        for row in rows
    ]


class Installation(Collector):
    """A collector with the fixtures' settings. It has new topics if given a broker, and may be given a keyspace."""

    def __init__(self, folder, kafka=None, cassandra=None, keyspace=None):
        super().__init__(folder, *(cassandra.flags(keyspace) if cassandra else ()))
        self.kafka = kafka
        self.topics = {route: kafka.create_topic(partitions=1) for route in ROUTES} if kafka else {}
        self.bare_port, self.ves_port = free_port(), free_port()
        self.config_file.write_text(self.settings())

    @classmethod
    def from_fixture(cls, folder, kafka=None, cassandra=None):
        """Copy the embedded store's fixture, or with `cassandra` the keyspace and its journal. Nothing is started."""
        collector = cls(folder, kafka, cassandra, cassandra and keyspaces.load(cassandra, read("keyspace")))
        collector.data_dir.mkdir(mode=0o700)
        with tarfile.open(FIXTURES / f"{'cassandra' if cassandra else 'embedded'}-folder.tar.xz") as archive:
            for member in archive:
                path = collector.data_dir / member.name
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(archive.extractfile(member).read())
        return collector

    def settings(self, schemas=("known",), fan=True):
        domains = {route: {"topic": topic} for route, topic in self.topics.items()}
        domains["power"] = {"type": "acme.Power"}
        domains["fan"] = domains.get("fan", {}) | {"type": "acme.Fan"}
        lines = [
            f"schemas = {json.dumps([str(HERE / 'protos' / f'{name}.proto') for name in schemas])}",
            f'[[listen]]\ntcp = {self.bare_port}\ntype = "acme.Probe"',
            '[types."acme.Probe"]\ntime = "sent_at"\ntime_unit = "us"',
            f"[ves]\nport = {self.ves_port}",
        ]
        if self.kafka:
            lines.append(f'[kafka]\nbrokers = ["{self.kafka.address}"]')
        for name, keys in domains.items():
            if fan or name != "fan":
                lines += [f"[ves.domains.{name}]", *(f'{key} = "{value}"' for key, value in keys.items())]
        return "\n".join(lines) + "\n"

    def query(self, table, *select, **more):
        """Some rows are from the year 9999, which is past the usual end of a test's query."""
        return super().query(table, *select, end_time=253_402_300_799_000_000, **more)

    def get(self, path):
        status, body = http(f"{self.api}/analytics/{path}")
        assert status == 200, body
        return json.loads(body)

    def by_sink(self, metric):
        page = http(f"http://127.0.0.1:{self.metrics_port}/metrics")[1].decode()
        samples = (sample for family in text_string_to_metric_families(page) for sample in family.samples)
        return {sample.labels["sink"]: int(sample.value) for sample in samples if sample.name == metric}

    def backlogs(self):
        return self.by_sink("pbtwist_journal_pending_messages")

    def drain(self):
        """Wait until no sink has a backlog, and the store answers."""

        def drained():
            return set(self.backlogs().values()) == {0} and http(f"{self.api}/analytics/tables")[0] == 200

        wait_for(drained, lambda: f"the backlogs {self.backlogs()} to drain:\n{self.log}", 60, 0.1)

    def run_rejects(self, *arguments):
        """Return the output of `pbtwist rejects`, as bytes."""
        command = [self.bin / "pbtwist", "rejects", "--data-dir", self.data_dir, *map(str, arguments)]
        return subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=60).stdout

    def tables(self):
        listed = self.get("tables?with=columns,span")
        return {table["name"]: without(["href"], [table])[0] for table in listed}

    def rows(self, tables):
        """Return every row of those tables, with the columns that their descriptions list."""
        return {
            name: self.query(name.removeprefix("StatTable."), *(column["name"] for column in table["columns"]))
            for name, table in tables.items()
        }

    def aggregates(self):
        return {
            name: rounded(self.query(table, *select, **({"where": [where]} if where else {})))
            for name, (table, select, where) in AGGREGATES.items()
        }

    def senders(self):
        return {sender["address"]: sender["last_seen"] for sender in self.get("senders")}

    def rejects(self):
        """Return the rejects, oldest first, each with its dumped bytes."""
        listed = [json.loads(line) for line in self.run_rejects("--json").splitlines()]
        with ThreadPoolExecutor(2) as pool:
            dumps = pool.map(lambda reject: self.run_rejects("--dump", reject["id"]), listed)
        return [reject | {"data": text(data)} for reject, data in zip(listed, dumps, strict=True)]

    def records(self):
        """Return each route's Kafka records, in order."""
        return {
            route: [
                {
                    "key": text(each.key()),
                    "value": text(each.value()),
                    "id": dict(each.headers())["pbtwist-id"].decode(),
                }
                for each in self.kafka.records(topic)
            ]
            for route, topic in self.topics.items()
        }

    def retry_with_late_schema(self):
        self.reload(self.settings(schemas=("known", "late")))
        self.run_rejects("--retry")
        self.drain()

    def send_and_store(self, sender, envelope):
        def delivered():
            return self.by_sink("pbtwist_sink_delivered_total").get("store", 0)

        before = delivered()
        self.send_tcp(envelope, source=sender)
        wait_for(lambda: delivered() > before, lambda: f"a new message to be stored:\n{self.log}")
