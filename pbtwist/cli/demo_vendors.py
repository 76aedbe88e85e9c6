"""Sends the reports of `pbtwist demo`'s routers as Cisco's or gNMI's messages."""

from collections.abc import Callable, Iterator
from typing import Any

from pbtwist.wire.vendors import CiscoTelemetry, SubscribeResponse

_COUNTERS = "Cisco-IOS-XR-infra-statsd-oper:infra-statistics/interfaces/interface/latest/generic-counters"
_CPU = "Cisco-IOS-XR-wdsysmon-fd-oper:system-monitoring/cpu-utilization"


def send_as_cisco(send: Callable[[bytes], None], report: Any, time: int) -> None:
    """Send kvGPB, as IOS XR does. `time` is in microseconds."""
    counters = [
        _row(
            ("interface-name", f"TenGigE0/0/0/{index}"),
            uint64_value={
                "packets-received": port.in_packets,
                "bytes-received": port.in_octets,
                "bytes-sent": port.out_octets,
            },
            uint32_value={"input-errors": port.in_errors, "output-drops": sum(q.drops for q in port.queues) % 2**32},
        )
        for index, port in enumerate(report.ports)
    ]
    cpu = _row(("node-name", "0/RP0/CPU0"), uint32_value={"total-cpu-one-minute": round(report.cpu_percent)})
    for path, rows in ((_COUNTERS, counters), (_CPU, [cpu])):
        message = CiscoTelemetry(
            node_id_str=report.name, encoding_path=path, msg_timestamp=time // 1000, data_gpbkv=rows
        )
        send(message.SerializeToString())


def send_as_gnmi(send: Callable[[bytes], None], report: Any, time: int) -> None:
    """Send a notification for each port, and one for the CPU. `time` is in microseconds."""
    for prefix, leaves in _notifications(report):
        updates = [
            {"path": {"elem": [{"name": name} for name in path.split("/")]}, "val": value}
            for path, value in leaves.items()
        ]
        notification = {"timestamp": time * 1000, "prefix": {"target": report.name, "elem": prefix}, "update": updates}
        send(SubscribeResponse(update=notification).SerializeToString())


def _row(key: tuple[str, str], **values: dict[str, int]) -> dict[str, object]:
    content = [{"name": name, kind: value} for kind, leaves in values.items() for name, value in leaves.items()]
    keys = [{"name": key[0], "string_value": key[1]}]
    return {"fields": [{"name": "keys", "fields": keys}, {"name": "content", "fields": content}]}


def _notifications(report: Any) -> Iterator[tuple[list[object], dict[str, object]]]:
    for number, port in enumerate(report.ports, 1):
        interface = {"name": "interface", "key": {"name": f"Ethernet{number}"}}
        leaves: dict[str, object] = {
            "oper-status": {"string_val": "UP" if port.state else "DOWN"},
            "counters/in-octets": {"uint_val": port.in_octets},
            "counters/out-octets": {"uint_val": port.out_octets},
            "counters/in-pkts": {"uint_val": port.in_packets},
            "counters/in-errors": {"uint_val": port.in_errors},
        }
        yield [{"name": "interfaces"}, interface, {"name": "state"}], leaves
    cpu = [{"name": "system"}, {"name": "cpus"}, {"name": "cpu", "key": {"index": "ALL"}}]
    yield cpu, {"state/total/instant": {"uint_val": round(report.cpu_percent)}}
