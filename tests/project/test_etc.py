"""The files in etc/ for systemd, Prometheus and Grafana."""

import json
import re
import shutil
import subprocess

import yaml

from testbed.collector import BIN, free_port, http
from tests.examples import example
from tests.support import ROOT, need

ETC = ROOT / "etc"


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout + result.stderr


def panel_queries():
    panels = json.loads((ETC / "grafana" / "collector.json").read_text())["panels"]
    return [target["expr"].replace("$__rate_interval", "1m") for panel in panels for target in panel["targets"]]


def test_the_systemd_unit_is_valid_and_hardened(tmp_path):
    need(shutil.which("systemd-analyze"), "systemd-analyze")
    unit = tmp_path / "pbtwist.service"
    unit.write_text((ETC / unit.name).read_text().replace("/opt/pbtwist/bin", str(BIN)))
    assert "pbtwist" not in run("systemd-analyze", "verify", unit)
    assert " OK" in run("systemd-analyze", "security", "--offline=true", "--threshold=20", unit).splitlines()[-1]


def test_the_alerts_fire_when_they_should(tmp_path):
    need(shutil.which("promtool"), "promtool")
    assert "SUCCESS" in run("promtool", "test", "rules", "alerts_test.yml", cwd=ETC / "prometheus")
    rules = [{"record": f"panel{number}", "expr": query} for number, query in enumerate(panel_queries())]
    (tmp_path / "panels.yml").write_text(yaml.safe_dump({"groups": [{"name": "panels", "rules": rules}]}))
    assert f"{len(rules)} rules found" in run("promtool", "check", "rules", tmp_path / "panels.yml")


def test_alerts_dashboard_and_manual_name_real_metrics(start):
    collector = start("--ves-port", free_port())
    collector.send_udp(example())
    collector.settle(1)
    page = http(f"http://127.0.0.1:{collector.metrics_port}/metrics")[1].decode()
    real = set(re.findall(r"^# TYPE (\w+)", page, re.M))

    def named(text):
        return {name.removesuffix("_bucket") for name in re.findall(r"\b(?:pbtwist|process)_\w+", text)}

    assert named((ETC / "prometheus" / "alerts.yml").read_text() + " ".join(panel_queries())) <= real
    documented = named((ROOT / "docs" / "monitoring.md").read_text())
    assert {name for name in documented if name.startswith("pbtwist_")} == {n for n in real if n.startswith("pbtwist_")}
