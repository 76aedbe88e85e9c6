"""What a collector tells systemd, and what it says of its retention."""

import socket

import pytest

from testbed.collector import Collector
from tests.examples import counters, example


@pytest.mark.parametrize("prefix", ["", "@"], ids=["path", "abstract"])
def test_systemd_hears_of_the_start_once_it_is_ready_and_then_of_the_stop(tmp_path, prefix):
    address = f"{prefix}{tmp_path.parent}/notify{len(prefix)}"
    collector = Collector(tmp_path, env={"NOTIFY_SOCKET": address})
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(address.replace("@", "\0"))
        systemd.settimeout(60)
        collector.spawn()
        try:
            assert systemd.recv(100) == b"READY=1"
            collector.send_tcp(example(7))
            assert collector.health("ready") == 200
            collector.settle(1)
            assert counters(collector) == [7]

            # A start that fails is never announced.
            second = Collector(tmp_path / "second", "--data-dir", collector.data_dir, env=collector.env)
            second.spawn()
            assert second.process.wait(60) == 1
            collector.stop()
            assert systemd.recv(100) == b"STOPPING=1"
        finally:
            collector.kill()


def test_the_log_and_check_give_the_retention_in_words(start, tmp_path):
    collector = start(
        config='retention = "6mo"\ntypes.A.retention = "36h"', env={"NOTIFY_SOCKET": str(tmp_path / "no")}
    )
    kept = "are kept for 180 days; those of A for 1 day 12 hours"
    collector.wait_for_log("Can't tell systemd READY=1")  # That harms nothing else.
    assert f"rows {kept}\n" in collector.cli("check", *map(str, collector.flags)).stdout
    collector.reload()
    assert collector.log.count(f"Rows {kept}\n") == 1
    collector.reload('retention = "6mo"\ntypes.A.retention = "forever"')
    assert "Rows are kept for 180 days; those of A for ever\n" in collector.log
