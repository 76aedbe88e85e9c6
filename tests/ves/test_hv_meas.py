from pbtwist import ves
from testbed.collector import free_port
from tests.ves.support import send


def test_hvmeas_events_are_taken_as_perf3gpp(start):
    collector = start(config=f"[ves]\nport = {(port := free_port())}")
    event = ves.perf3gpp("gnb-1", {"NRCellCU=1": {"RRC.ConnMean": 12}})
    event.commonEventHeader.domain = "hvMeas"
    send(collector, ves.frame(event), port)
    collector.settle(1)
    assert collector.query("perf3gpp", "measType", "value") == [{"measType": "RRC.ConnMean", "value": 12}]
