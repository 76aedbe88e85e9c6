"""What is left after a real gNMI target, which reports on change, has deleted and replaced things."""

import pytest

from pbtwist.wire.vendors import SubscribeResponse
from testbed.collector import Collector
from testbed.devices import GnmiTarget
from testbed.vendor_messages import as_json, gnmi

START = 1_790_000_000


def at(second, prefix, updates, *deletes, atomic=False):
    response = SubscribeResponse.FromString(gnmi(prefix, updates, *deletes, time=(START + second) * 10**9))
    response.update.atomic = atomic
    return response.SerializeToString()


def ports(top):
    return [at(0, f"{top}/card[slot={name[0]}]/port[name={name}]/state", {"n": 1}) for name in ("1a", "1b", "2a")]


CASES = {
    "entry": ([at(9, "entry/card[slot=1]", {}, "port[name=1a]")], ["1b", "2a"]),
    "leaf": ([at(9, "leaf/card[slot=1]/port[name=1a]", {}, "state/n", "state/other")], ["1b", "2a"]),
    "list": ([at(9, "list/card[slot=1]", {}, "port")], ["2a"]),
    "top": ([at(9, "", {}, "top"), at(10, "top/card[slot=2]/port[name=2a]", {"state/n": 1})], ["2a"]),
    "wildcard": ([at(9, "wildcard", {}, "card[slot=1]/port[name=*]")], ["2a"]),
    "atomic": ([at(9, "atomic/card[slot=1]", {"port[name=1b]/state/n": 1}, atomic=True)], ["1b", "2a"]),
    "own": ([at(9, "own/card[slot=1]/port[name=1a]/state", {"other": 1}, atomic=True)], ["1b", "2a"]),
    "refilled": ([at(9, "refilled/card[slot=1]", {"port[name=1b]/state/n": 1}, "port")], ["1b", "2a"]),
    "json": (
        [at(9, "json/card[slot=1]", {"": as_json({"port": [{"name": "1b", "state": {"n": 1}}]})}, atomic=True)],
        ["1b", "2a"],
    ),
}


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    with GnmiTarget() as target:
        target.first = [each for top, (changes, _) in CASES.items() for each in (*ports(top), *changes)]
        target.first += [at(10 * n, "counted[name=a]", {"octets": 500 * n}, atomic=True) for n in range(1, 6)]
        target.first += [at(10 * n, "", {"renewed[name=a]/octets": 500 * n}, "renewed[name=a]") for n in range(1, 6)]
        config = f'[[subscribe]]\ntargets = ["{target.address}"]\npaths = ["/"]\nmode = "on_change"\ntls = false'
        with Collector(tmp_path_factory.mktemp("deletes"), config=config) as running:
            running.settle(len(target.first))
            yield running


@pytest.mark.parametrize("compacted", [False, True], ids=["raw", "compacted"])
def test_the_latest_values_are_those_that_the_device_still_has(collector, compacted):
    if compacted:
        collector.cli("compact").check_returncode()

    def names(top, second):
        times = {"start_time": (START + second) * 10**6, "end_time": (START + second + 1) * 10**6}
        return [row["name"] for row in collector.query(f"gnmi.{top}.card.port.state", "name", "LAST(n)", **times)]

    assert {top: names(top, 5) for top in CASES} == {top: ["1a", "1b", "2a"] for top in CASES}
    assert {top: names(top, 3600) for top in CASES} == {top: left for top, (_, left) in CASES.items()}
    for table in ("gnmi.counted", "gnmi.renewed"):
        assert collector.query(table, "name", "RATE(octets)", "LAST(octets)", "LAST(T)") == [
            {"name": "a", "RATE(octets)": 50, "LAST(octets)": 2500, "LAST(T)": (START + 50) * 10**6}
        ]
