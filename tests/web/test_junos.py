"""Rates of Junos counters: from real routers' bytes, and through the Grafana dashboard."""

import json
import re
import struct
import time
from itertools import pairwise
from urllib.parse import urlencode

import pytest
import yaml

from testbed.collector import free_port
from tests.support import ROOT, proto, samples
from tests.web.support import get

GRAFANA = ROOT / "etc" / "grafana"
SENSOR = """syntax = "proto2";
message Traffic { optional uint64 if_pkts = 1; optional uint64 if_octets = 2; }
message Queue {
  optional uint32 queue_number = 1; optional uint64 tail_drop_packets = 4; optional uint64 red_drop_packets = 7; }
message Port {
  optional string if_name = 1; repeated Queue egress_queue_info = 5;
  optional Traffic ingress_stats = 7; optional Traffic egress_stats = 8; }
message Ports { repeated Port interface_stats = 1; }
message Sensors { optional Ports jnpr_interface_ext = 3; }
message Vendors { optional Sensors juniperNetworks = 2636; }
message TelemetryStream {
  optional string system_id = 1; optional uint64 timestamp = 6; optional Vendors enterprise = 101; }
"""


def test_rates_of_a_real_router_equal_the_plain_calculation(start):
    folder, port = samples("junos"), free_port()
    collector = start("--schemas", folder / "ports.proto", config=f'[[listen]]\ntcp = {port}\ntype = "TelemetryStream"')
    data, reports = (folder / "ifd_series.len32").read_bytes(), []
    while data:
        end = 4 + struct.unpack_from(">I", data)[0]
        reports.append(data[4:end])
        data = data[end:]
    collector.send_tcp(*reports, port=port)
    collector.settle(10)

    readings = []
    for report in map(proto(SENSOR)["TelemetryStream"].FromString, reports):
        (interface,) = report.enterprise.juniperNetworks.jnpr_interface_ext.interface_stats
        readings.append((report.timestamp * (1000 if report.timestamp > 1e12 else 1_000_000), interface))
    readings.sort(key=lambda reading: reading[0])
    rates = []
    for side in ("ingress_stats", "egress_stats"):
        counts = [(moment, getattr(interface, side).if_octets) for moment, interface in readings]
        steps = [(t1, n1 - n0, (t1 - t0) / 1e6) for (t0, n0), (t1, n1) in pairwise(counts) if t1 > t0 and n1 >= n0]
        assert collector.query(side, "T", "RATE(if_octets) AS rate") == [
            {"T": moment, "rate": pytest.approx(rise / seconds, rel=1e-12)} for moment, rise, seconds in steps
        ]
        _, rise, seconds = map(sum, zip(*steps, strict=True))
        assert collector.query(side, "INCREASE(if_octets) AS rise", "RATE(if_octets) * 8 AS bps") == [
            {"rise": rise, "bps": pytest.approx(8 * rise / seconds, rel=1e-12)}
        ]
        rates += [rise / seconds for _, rise, seconds in steps]
    assert len(set(rates)) > 2


def report(seconds, router="mx1", ports=("xe-0/0/0", "ge-0/0/1")):
    def port(name):
        return {
            "if_name": name,
            "ingress_stats": {"if_pkts": seconds * 3, "if_octets": seconds * 100},
            "egress_stats": {"if_pkts": seconds * 5, "if_octets": seconds * 200},
            "egress_queue_info": [
                {"queue_number": 4, "tail_drop_packets": seconds * 7, "red_drop_packets": seconds * 9}
            ],
        }

    sensors = {"juniperNetworks": {"jnpr_interface_ext": {"interface_stats": list(map(port, ports))}}}
    return proto(SENSOR).envelope("TelemetryStream", {"system_id": router, "enterprise": sensors}, seconds * 1_000_000)


def test_each_panel_of_the_dashboard_gets_its_series(start, tmp_path):
    (tmp_path / "read.token").write_text("for-grafana")
    collector, now = start(config='[api]\nread_token_file = "read.token"'), int(time.time())
    collector.send_tcp(*(report(now - back) for back in range(0, 300, 10)))
    collector.send_tcp(report(now, "mx2 (lab):10.0.0.2", ["et-1/0/0"]), report(now - 7200, "retired"))
    collector.settle(32)
    dashboard = json.loads((GRAFANA / "junos.json").read_text())
    (source,) = yaml.safe_load((GRAFANA / "datasource.yaml").read_text())["datasources"]
    assert (source["jsonData"]["allowedHosts"], source["jsonData"]["auth_method"]) == ([source["url"]], "bearerToken")
    token = source["secureJsonData"]["bearerToken"].replace("${PBTWIST_READ_TOKEN}", "for-grafana")
    lists = {each["name"]: each for each in dashboard["templating"]["list"]}
    variables = {name: each.get("allValue", each["current"]["value"]) for name, each in lists.items()}
    variables |= {"__timeFrom": str((now - 3600) * 1000), "__timeTo": str(now * 1000)}

    def points(target, **chosen):
        """Grafana writes the chosen values of `${name:regex}` escaped, and several of them in brackets."""
        escaped = {
            name: [re.sub(r"[][\\^$*+?.()|{}/]", r"\\\g<0>", each) for each in own] for name, own in chosen.items()
        }
        given = variables | {name: f"({'|'.join(own)})" if own[1:] else own[0] for name, own in escaped.items()}

        def expand(text):
            return re.sub(r"\$\{(\w+)(?::regex)?\}", lambda match: given[match[1]], text)

        parameters = [(each["key"], expand(each["value"])) for each in target["url_options"]["params"]]
        return get(collector, f"{target['url']}?{urlencode(parameters)}", headers={"Authorization": f"Bearer {token}"})

    routers, interfaces = (lists[name]["query"]["infinityQuery"] for name in ("router", "interface"))
    assert (names := points(routers)) == ["mx1", "mx2 (lab):10.0.0.2"]
    assert points(interfaces) == points(interfaces, router=names) == ["et-1/0/0", "ge-0/0/1", "xe-0/0/0"]
    assert points(interfaces, router=names[1:]) == ["et-1/0/0"]

    values = {}
    for panel in dashboard["panels"]:
        (target,) = panel["targets"]
        assert target["datasource"] == {"type": source["type"], "uid": source["uid"]}
        kinds = {"timestamp_epoch": int, "string": str, "number": float}
        columns = {each["selector"]: kinds[each["type"]] for each in target["columns"]}
        answer = points(target)
        assert all({key: type(value) for key, value in point.items()} == columns for point in answer)
        assert [point["time"] for point in answer] == sorted(point["time"] for point in answer)
        assert {point["if_name"] for point in answer} == {"xe-0/0/0", "ge-0/0/1"}
        assert {point["if_name"] for point in points(target, interface=["xe-0/0/0", "et-1/0/0"])} == {"xe-0/0/0"}
        assert points(target, router=["other"]) == []
        (values[panel["title"]],) = {point[target["columns"][-1]["selector"]] for point in answer}
    assert values == {
        "Traffic in": 800,
        "Traffic out": 1600,
        "Packets in": 3,
        "Packets out": 5,
        "Tail drops, by queue": 7,
        "RED drops, by queue": 9,
    }
