"""Senders outside this environment: in Go, and in a Python that has only protobuf 5."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from testbed.collector import BIN, Collector, wait_for
from tests.support import ROOT, need

OLD_PROTOBUF = """
import sys
from google.protobuf import __version__, any_pb2, type_pb2
import pbtwist
from pbtwist.client import Sender

assert __version__.startswith("5.") and "site-packages" in pbtwist.__file__
boxed = any_pb2.Any()
boxed.Pack(type_pb2.EnumValue(number=5))
with Sender(sys.argv[1]) as sender:
    sender.send(type_pb2.Enum(name="old", options=[{"value": boxed}]))
"""


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    with Collector(tmp_path_factory.mktemp("elsewhere")) as running:
        yield running


def run(*command, **options):
    environment = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}", "PYTHONPATH": ""}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr


def rows(collector, table, *select):
    wait_for(lambda: not collector.metric("pbtwist_journal_pending_messages"), "the rows")
    return collector.query(table, *select)


def test_the_client_needs_only_protobuf_5(collector, tmp_path):
    for name in ("pbtwist", "protos", "twisted"):
        shutil.copytree(ROOT / name, tmp_path / "source" / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "source")
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    python = tmp_path / "venv" / "bin" / "python"
    install = (sys.executable, "-m", "pip", "--python", python, "install", "--quiet", "--no-compile", "--no-deps")
    run(*install, "protobuf==5.26.1", tmp_path / "source")
    run(python, "-c", OLD_PROTOBUF, f"127.0.0.1:{collector.port}", cwd=tmp_path)
    assert rows(collector, "google.protobuf.Enum.google.protobuf.Enum.options.value", "number") == [{"number": 5}]


def test_the_go_sender_builds_as_the_manual_says_and_outlives_a_kill(collector, tmp_path):
    need(shutil.which("go") and shutil.which("protoc-gen-go"), "Go and protoc-gen-go")
    shutil.copytree(ROOT / "examples" / "go", folder := tmp_path / "examples" / "go")
    (script,) = re.findall(r"^```bash\n(.*?)^```", (ROOT / "docs" / "sending.md").read_text(), re.M | re.S)
    run("bash", "-ec", script.replace("localhost:3333", address := f"127.0.0.1:{collector.port}"), cwd=tmp_path)
    assert rows(collector, "Stats.Stats", "name", "qps") == [{"name": "web7", "qps": 12}]

    (lines := tmp_path / "lines").write_text("".join(f"web8 {number}\n" for number in range(13, 20_000)))
    with lines.open() as source, subprocess.Popen([folder / "sender", "-to", address], stdin=source) as sender:
        wait_for(lambda: collector.metric("pbtwist_messages_received_total") > 1500, "a start", every=0.01)
        collector.kill()
        collector.start()
    assert sender.returncode == 0
    assert sorted(row["qps"] for row in rows(collector, "Stats.Stats", "qps")) == list(range(12, 20_000))


def test_every_shipped_proto_file_generates_go(tmp_path):
    need(shutil.which("protoc-gen-go"), "protoc-gen-go")
    names = [file.name for file in ROOT.glob("protos/*.proto")]
    run(sys.executable, "-m", "grpc_tools.protoc", "-Iprotos", f"--go_out={tmp_path}", *names, cwd=ROOT)
    assert "package envelope" in (tmp_path / "pbtwist" / "envelope" / "envelope.pb.go").read_text()
