"""A real Prometheus, with the examples in etc/prometheus."""

import json
import shutil
import subprocess
import time

import yaml

from pbtwist.client import Sender
from pbtwist.wire.protofiles import OWN_PROTOS, load_pool, message_class
from testbed import jvm
from testbed.collector import free_port, http, wait_for
from tests.support import ROOT, need

EXAMPLES = ROOT / "etc" / "prometheus"


def test_prometheus_fires_when_a_port_passes_90_percent(start, tmp_path):
    need(shutil.which("prometheus"), "Prometheus")
    (tmp_path / "read.token").write_text("for-prometheus\n")
    collector, port, now = start(config='[api]\nread_token_file = "read.token"'), free_port(), int(time.time())
    settings = yaml.safe_load((EXAMPLES / "scrape.yml").read_text())
    settings["global"] = {"scrape_interval": "1s", "evaluation_interval": "200ms"}
    settings["rule_files"] = [str(EXAMPLES / name) for name in settings["rule_files"]]
    for job, own in zip(settings["scrape_configs"], (collector.metrics_port, collector.api_port), strict=True):
        job["static_configs"] = [{"targets": [f"127.0.0.1:{own}"]}]
    settings["scrape_configs"][1]["authorization"] = {"credentials_file": "read.token"}
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(settings))

    def report(ago, *octets):
        ports = [{"port": f"ge-0/0/{n}", "speed_mbps": 8, "in_octets": each} for n, each in enumerate(octets)]
        with Sender(f"127.0.0.1:{collector.port}") as sender:
            sender.send(router(name='edge "1"', ports=ports), (now - ago) * 10**6)

    def ask(path):
        status, answer = http(f"http://127.0.0.1:{port}/api/v1/{path}")
        return json.loads(answer)["data"] if status == 200 else {}

    def firing():
        return [each for each in ask("alerts")["alerts"] if each["state"] == "firing"]

    router = message_class(load_pool([OWN_PROTOS / "demo.proto"]), "demo.Router")
    report(100, 0, 0)
    report(90, 8_900_000, 8_900_000)
    command = ["prometheus", "--config.file=prometheus.yml", "--storage.tsdb.path=tsdb"]
    with subprocess.Popen([*command, f"--web.listen-address=127.0.0.1:{port}"], cwd=tmp_path) as prometheus:
        try:
            wait_for(lambda: jvm.listening(port), "Prometheus")
            samples = wait_for(lambda: ask("query?query=port_in_percent").get("result"), "a scrape")
            assert [round(float(each["value"][1]), 6) for each in samples] == [89, 89]
            assert not firing()
            report(0, 95_000_000, 89_000_000)
            (alert,) = wait_for(firing, "the alert")
        finally:
            prometheus.kill()
    assert alert["labels"]["alertname"] == "PortNearlyFull"
    assert alert["annotations"]["summary"] == 'edge "1" ge-0/0/0 is 95% full'
