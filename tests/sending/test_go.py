"""The manual's sender in Go."""

import os
import re
import shutil
import subprocess
import sys

from testbed.collector import BIN, wait_for
from tests.support import ROOT, need


def run(*command, **options):
    environment = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}", "PYTHONPATH": ""}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


def rows(collector, table, *select):
    wait_for(lambda: not collector.metric("pbtwist_journal_pending_messages"), "the rows")
    return collector.query(table, *select)


def test_the_go_sender_builds_as_the_manual_says_and_outlives_a_kill(collector, tmp_path):
    need(shutil.which("go") and shutil.which("protoc-gen-go"), "Go and protoc-gen-go")
    shutil.copytree(ROOT / "examples" / "go", folder := tmp_path / "examples" / "go")
    (script,) = re.findall(r"^```bash\n(.*?)^```", (ROOT / "docs" / "sending.md").read_text(), re.M | re.S)
    run("bash", "-ec", script.replace("localhost:3333", address := f"127.0.0.1:{collector.port}"), cwd=tmp_path)
    assert rows(collector, "Stats.Stats", "name", "qps") == [{"name": "web7", "qps": 12}]

    (lines := tmp_path / "lines").write_text("".join(f"web8 {number}\n" for number in range(13, 8000)))
    before = collector.metric("pbtwist_messages_received_total")
    with lines.open() as source, subprocess.Popen([folder / "sender", "-to", address], stdin=source) as sender:
        wait_for(lambda: collector.metric("pbtwist_messages_received_total") > before + 1500, "a start", every=0.01)
        collector.kill()
        collector.start()
    assert sender.returncode == 0
    assert sorted(row["qps"] for row in rows(collector, "Stats.Stats", "UUID", "qps")) == list(range(12, 8000))


def test_every_shipped_proto_file_generates_go(tmp_path):
    need(shutil.which("protoc-gen-go"), "protoc-gen-go")
    names = [file.name for file in ROOT.glob("protos/*.proto")]
    run(sys.executable, "-m", "grpc_tools.protoc", "-Iprotos", f"--go_out={tmp_path}", *names, cwd=ROOT)
    assert "package envelope" in (tmp_path / "pbtwist" / "envelope" / "envelope.pb.go").read_text()
