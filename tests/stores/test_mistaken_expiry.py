"""Retention deletes nothing for good on the word of a clock that has jumped, or of a name that is nearly right."""

import math
import time

import pytest
from twisted.internet.defer import maybeDeferred
from twisted.internet.task import Clock
from twisted.logger import capturedLogs, formatEvent

from pbtwist.config.settings import Config, TypeSettings
from pbtwist.core.rows import ARRIVED, TIME, TableName
from pbtwist.runtime.component import Context
from pbtwist.series.upkeep import Upkeep
from pbtwist.stores.embedded.store import EmbeddedStore
from tests.stores.support import NOON, TABLE, N, Probed, make_rows

DAY = 86_400


class Machine:
    """It has an embedded store under a retention of 30 days, and a time of day that is `error` seconds ahead."""

    def __init__(self, folder, **types):
        self.config = Config(data_dir=folder, retention=30 * DAY, types=types)
        self.clock, self.began, self.error, self.store = Clock(), time.time(), 0, None
        self.restart()

    def now(self):
        return self.began + self.clock.seconds() + self.error

    def restart(self):
        if self.store:
            self.store.stopService()
        self.store = EmbeddedStore(Context(self.clock, self.config, self.now, lambda *_: maybeDeferred))
        self.store.startService()
        self.probed = Probed(None, self.store)
        self.upkeep = Upkeep(self.probed.series, self.config.data_dir / "compaction", self.now)

    def write(self, batch, ages, table=TABLE):
        """Each row says how many days ago it arrived. All are of one day, and so would share a block."""
        arrivals = [int((self.now() - age * DAY) * 1e6) for age in ages]
        self.store._write([make_rows({N: ages, TIME: [NOON] * len(ages), ARRIVED: arrivals}, batch, table=table)])

    def live(self, seconds):
        """Let expiry and compaction do all that they want to."""
        self.clock.pump([60, seconds - 460, 400])
        for table in self.store.tables():
            outstanding = self.upkeep.outstanding(table.name)
            while self.upkeep.step(table.name, lambda: None, outstanding) is not None:
                pass

    def on_disk(self, table=TABLE):
        with self.probed.series.view(table) as view:
            return sum(each.rows for each in view.snapshot.bundles)


@pytest.mark.parametrize("restarts", [False, True])
def test_rows_come_back_when_a_clock_that_was_years_ahead_is_set_right(tmp_path, restarts):
    machine = Machine(tmp_path)
    machine.write(1, [20, 10])
    machine.live(1000)
    machine.write(2, [5, 1])
    machine.error = 3650 * DAY
    with capturedLogs() as events:
        for batch in (3, 4):
            if restarts:
                machine.restart()
            machine.write(batch, [0])
            machine.live(DAY)
    machine.error = 0
    machine.live(1000)
    assert machine.probed.read(N) == [20, 10, 5, 1, 0, 0]
    (warning,) = map(formatEvent, events)
    assert warning.startswith("The clock is 3,650 days ahead")


def test_after_a_long_stop_rows_leave_answers_at_once_and_the_disk_three_days_later(tmp_path):
    machine = Machine(tmp_path)
    machine.write(1, [29, 20, 1])
    machine.live(1000)
    machine.error, found = 15 * DAY, []
    for _ in range(3):
        machine.restart()
        machine.live(1.3 * DAY)
        found.append((machine.probed.read(N), machine.on_disk()))
    assert [rows for rows, _ in found] == [[1]] * 3
    assert [count for _, count in found] == [3, 2, 1]  # The oldest goes when it would have without the stop.


ROUTER, OTHER = TableName("demo.Router", "demo.Router.ports"), TableName("demo.MyRouter", "demo.MyRouter")
CISCO = TableName("cisco", "Cisco_IOS_XR_shellutil_oper.system_time.uptime")


@pytest.mark.parametrize(
    ("name", "path", "table", "kept"),
    [
        ("demo.router", None, ROUTER, 2),
        ("Router", None, ROUTER, 2),
        (".demo.Router", None, ROUTER, 2),
        ("StatTable.demo.Router.demo.Router", None, ROUTER, 2),
        ("Cisco-IOS-XR-shellutil-oper:system-time", None, CISCO, 2),
        ("Uptime_Bag", "Cisco-IOS-XR-shellutil-oper:system-time/uptime", CISCO, 2),
        *((name, None, ROUTER, 2) for name in ("demo.Ruoter", "dmeo.Router", "demo.Routers", "Ruter", "demo.Riuter")),
        *((name, None, ROUTER, 2) for name in ("demo.Router.prots", "acme.Router", "acme.Router.ports", "demo.ports")),
        ("cisko", None, CISCO, 2),
        ("cisco.Cisco_IOS_XR_shelutil_oper.system_tmie", None, CISCO, 2),
        ("acme.*", None, TableName("acme.lab.Power", "acme.lab.Power"), 2),
        ("cisco.Cisco_IOS_XR_shellutil_oper.system_time.clock", None, CISCO, 1),
        ("cisco.rib_ipv6", None, TableName("cisco", "rib_ipv4"), 1),
        ("cisco.rib_ivp4", None, TableName("cisco", "rib_ipv4"), 2),
        ("demo.Router.fans", None, ROUTER, 1),
        ("demo.Switch", None, ROUTER, 1),
        ("demo.MyRouter", None, TableName("lab.demo.MyRouter", "lab.demo.MyRouter"), 1),
    ],
)
def test_rows_stay_on_the_disk_while_a_name_that_covers_nothing_seems_meant_for_them(tmp_path, name, path, table, kept):
    machine = Machine(tmp_path, **{name: TypeSettings(retention=math.inf, path=path)})
    for batch, each in enumerate([table, OTHER]):
        machine.write(batch, [40, 1], each)
    machine.live(1000)
    assert (machine.probed.read(N, table=table), machine.on_disk(table)) == ([1], kept)
    assert machine.on_disk(OTHER) == 1 + (name == "demo.MyRouter")


def test_a_misspelt_name_gives_no_row_on_cassandra_the_shorter_time_to_live(open_cassandra, cql, keyspace):
    store = open_cassandra()
    store.reload(DAY, Ruoter=300 * DAY, Switch2=300 * DAY)
    for batch, name in enumerate(["Router", "Switch2", "Switch", "Fan"]):
        store.write(make_rows({N: [1]}, batch, table=TableName(name, name)))
    found = cql.execute(f"SELECT stat_name, TTL(data) FROM {keyspace}.segments")
    assert {name: round(ttl / DAY) for name, ttl in found} == {"Router": 300, "Switch2": 300, "Switch": 1, "Fan": 1}
