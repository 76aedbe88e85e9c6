"""Vendors' counters give the rates of the traffic that made them, with no settings, from a real collector."""

import random

import pytest

from pbtwist.wire.protofiles import load_pool, message_class
from pbtwist.wire.vendors import JunosHeader
from testbed.collector import Collector, free_port
from testbed.vendor_messages import U32, as_json, cisco, gnmi, huawei, kv_row

START_MS = 1_790_000_000_000
RATES = {1: 1000, 2: 3000, 3: 7000}
"""Each port, by its number, passes this many bytes a second."""
HUAWEI = """syntax = "proto3"; package huawei_ifm;
message Ifm { repeated Interface interface = 1; }
message Interface { string name = 1; string status = 2; uint64 octets = 3; }
"""


def count(port, ms):
    """All counters start far apart, so that one taken for another gives an absurd rate."""
    return port * 10**12 + RATES[port] * (ms - START_MS) // 1000


def rounds(rng):
    """Yield the time of each round, and its ports in any order. Now and then one is missing."""
    for step in range(30):
        ports = rng.sample(list(RATES), len(RATES))
        yield START_MS + step * 10_000 + rng.randrange(500), ports[: 2 if step % 7 == 3 else 3]


def status(ms):
    return "UP" if (ms - START_MS) // 70_000 % 2 else "DORMANT"


def leaf_by_leaf(rng):
    """As Arista does, stamp each leaf with its last change, repeat old ones, and move the end of the prefix."""
    for now, ports in rounds(rng):
        for port in ports:
            steps, ms = ["leaves", f"port[name={port}]", "counters"], now - rng.randrange(3000)
            for leaf, value, time in [
                ("octets", count(port, ms), ms),
                ("errors", 5, START_MS),
                ("state", status(now), now),
            ]:
                for _ in range(rng.choice([1, 1, 2])):
                    cut = rng.randrange(4)
                    yield gnmi("/".join(steps[:cut]), {"/".join([*steps[cut:], leaf]): value}, time=time * 10**6)


def beside_deletes(rng):
    for now, ports in rounds(rng):
        for port in ports:
            gone = ["note"] * rng.randrange(2)
            yield gnmi(f"deletes/port[name={port}]/counters", {"octets": count(port, now)}, *gone, time=now * 10**6)


def json_lists(rng):
    for now, ports in rounds(rng):
        entries = [
            {"description": status(now), "name": str(port), "counters": {"octets": str(count(port, now))}}
            for port in ports
        ]
        yield gnmi("", {"json": as_json({"oc:port": entries})}, time=now * 10**6)


def line_cards(rng):
    for now, ports in rounds(rng):
        for card in ports:
            header = {"id": 1, "msg": JunosHeader(system_id="mx", component_id=card).SerializeToString()}
            extension = [{"registered_ext": header}]
            yield gnmi("cards/port[name=ae0]", {"octets": count(card, now)}, time=now * 10**6, extension=extension)


def rows_without_keys(rng):
    for now, ports in rounds(rng):
        rows = []
        for port in ports:
            ms = now + rng.randrange(900)
            state = {"oper-status": status(now), "counters": {"octets": count(port, ms)}}
            rows.append(kv_row({}, {"port": {"name": str(port), "state": state}}, timestamp=ms))
        yield cisco("shallow", *rows, time=now)


def equal_names(rng):
    for now, ports in rounds(rng):
        entries = [{"process-name": "bash", "process-id": U32(port), "octets": count(port, now)} for port in ports]
        yield cisco("cpu", kv_row({"node-name": "0/0"}, {"process": entries}), time=now)


def leaves_with_times(rng):
    for now, ports in rounds(rng):
        for port in ports:
            ms = now + rng.choice([0, 2000, 4000])
            content = {"errors": 5, "octets": (("uint64_value", count(port, ms)), ("timestamp", ms))}
            yield cisco("timed", kv_row({"name": str(port)}, content), time=now)


def narrow_counters(rng):
    for now, ports in rounds(rng):
        wrapped = {port: U32((count(port, now) - count(port, START_MS + 155_000)) % 2**32) for port in ports}
        yield cisco("narrow", *(kv_row({"name": str(port)}, {"octets": n}) for port, n in wrapped.items()), time=now)


def numbers_in_text(rng):
    for now, ports in rounds(rng):
        entries = [{"name": f"e{port}", "state": status(now), "octets": str(count(port, now))} for port in ports]
        yield cisco("show int", kv_row({}, {"": {"ROW": {"": entries}}}), time=now)


def names_like_decimals(rng):
    for now, ports in rounds(rng):
        names = {1: "1.1", 2: "1.10", 3: "1.100"}
        entries = [{"name": names[port], "slot": port, "octets": str(count(port, now))} for port in ports]
        yield gnmi("", {"dotted": as_json({"port": entries})}, time=now * 10**6)


def numbered_entries(rng):
    for now, ports in rounds(rng):
        entries = [{"direction": "in", "vlan": U32(port), "octets": count(port, now)} for port in ports]
        yield cisco("numbered", kv_row({"name": "e"}, {"entry": entries}), time=now)


def numbered_json_entries(rng):
    for now, ports in rounds(rng):
        entries = [{"afi": "v4", "lane": str(port), "state": {"octets": count(port, now)}} for port in ports]
        yield gnmi("", {"numbered": as_json({"entry": entries})}, time=now * 10**6)


def a_time_comes_first(rng):
    for now, ports in rounds(rng):
        minutes, seconds = divmod((now - START_MS) // 1000, 60)
        first = {
            1: {"uptime": f"{seconds} seconds after {minutes}"},
            2: {"last-flap": f"00:{minutes:02}:{seconds:02}"},
            3: {"cleared": f"{minutes}m{seconds}s"},
        }
        rows = [kv_row({"name": str(port)}, {"stats": first[port] | {"octets": count(port, now)}}) for port in ports]
        yield cisco("up", *rows, time=now)


def any_subset_of_leaves(rng):
    """One port's counter has 32 bits and wraps, and the others' have 64."""
    for now, ports in rounds(rng):
        for port in ports:
            since = count(port, now) - count(port, START_MS + 155_000)
            octets = U32(since % 2**32) if port == 1 else count(port, now)
            others = {f"n{n}": U32(n) for n in range(12) if rng.random() < 0.5}
            yield cisco("subsets", kv_row({"name": str(port)}, others | {"octets": octets}), time=now)


def huawei_rows(rng, inner):
    for now, ports in rounds(rng):
        rows = []
        for port in ports:
            ms = now + rng.randrange(900)
            content = inner(interface=[{"name": str(port), "status": status(now), "octets": count(port, ms)}])
            rows.append({"timestamp": ms, "content": content.SerializeToString()})
        yield huawei("huawei-ifm:ifm", *rows, time=now)


CASES = {
    "gnmi.leaves.port.counters": ("name", leaf_by_leaf),
    "gnmi.deletes.port.counters": ("name", beside_deletes),
    "gnmi.json.port.counters": ("name", json_lists),
    "gnmi.dotted.port": ("slot", names_like_decimals),
    "gnmi.cards.port": ("component_id", line_cards),
    "cisco.shallow.port.state.counters": ("name", rows_without_keys),
    "cisco.cpu.process": ("process_id", equal_names),
    "cisco.up.stats": ("name", a_time_comes_first),
    "cisco.subsets": ("name", any_subset_of_leaves),
    "cisco.numbered.entry": ("vlan", numbered_entries),
    "gnmi.numbered.entry.state": ("lane", numbered_json_entries),
    "cisco.timed": ("name", leaves_with_times),
    "cisco.narrow": ("name", narrow_counters),
    "cisco.show_int.ROW": ("name", numbers_in_text),
}


@pytest.fixture(scope="module", params=["embedded", "cassandra"])
def collector(request, tmp_path_factory):
    (folder := tmp_path_factory.mktemp("vendors")).joinpath("ifm.proto").write_text(HUAWEI)
    inner, rng = message_class(load_pool([folder / "ifm.proto"]), "huawei_ifm.Ifm"), random.Random(15)
    traffic = {"cisco": [], "gnmi": [], "huawei": list(huawei_rows(rng, inner))}
    for table, (_, make) in CASES.items():
        traffic[table.partition(".")[0]] += make(rng)
    ports = {format: free_port() for format in traffic}
    listener = '[[listen]]\nformat = "{}"\ntcp = {}\nframing = "len32"\nschemas = ["ifm.proto"]\n'
    flags = request.getfixturevalue("cassandra").flags() if request.param == "cassandra" else ()
    with Collector(folder, *flags, config="".join(listener.format(*each) for each in ports.items())) as running:
        for format, messages in traffic.items():
            running.send_tcp(*messages, port=ports[format])
        running.settle(sum(map(len, traffic.values())), timeout=120)
        assert not running.metric("pbtwist_messages_rejected_total")
        yield running


@pytest.mark.parametrize("compacted", [False, True], ids=["raw", "compacted"])
def test_rates_are_those_of_the_traffic(collector, compacted):
    if compacted:
        collector.cli("compact").check_returncode()
    wrong = {}
    for table, key in [*((table, key) for table, (key, _) in CASES.items()), ("huawei_ifm.Ifm.interface", "name")]:
        found = {str(row[key])[-1]: row["RATE(octets)"] for row in collector.query(table, key, "RATE(octets)")}
        totals = [row["RATE(octets)"] for row in collector.query(table, "T=60", "RATE(octets)")]
        if found != pytest.approx({str(port): rate for port, rate in RATES.items()}, rel=1e-4):
            wrong[table] = found
        if len(totals) < 5 or totals != pytest.approx([sum(RATES.values())] * len(totals), rel=1e-3):
            wrong[f"the total of {table}"] = totals
    assert not wrong
