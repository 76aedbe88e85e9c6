"""Under twistd's and twist's own options, and refusing to start."""

import json
import os
import pwd
import shutil
import socket
import sqlite3
import stat
import subprocess
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path

import duckdb
import psutil
import pytest

from testbed.collector import BIN, Collector, wait_for
from tests.examples import EXAMPLE, counters, example
from tests.support import ROOT, need


def refusal(collector):
    """The one line that a collector prints as it fails to start."""
    (collector.folder / "collector.log").unlink(missing_ok=True)
    collector.spawn()
    assert collector.process.wait(60) == 1
    (line,) = collector.log.splitlines()
    assert line.startswith("pbcollector: ")
    return line


def works(collector, counter=1):
    collector.send_udp(example(counter))
    collector.send_tcp(example(counter))
    collector.settle(2)
    return counters(collector) == [counter] * 2


@contextmanager
def daemon(collector, pidfile, *options):
    collector.launcher = ["twistd", "--pidfile", str(pidfile), *options]
    collector.spawn()
    assert collector.process.wait(60) == 0, collector.log
    process = psutil.Process(int(pidfile.read_text()))
    try:
        wait_for(lambda: collector.health("ready") == 200, "the daemon")
        yield process
    finally:
        process.terminate()
        wait_for(lambda: not process.is_running() or process.status() == "zombie", "the daemon to stop")


def test_daemonised_with_a_pidfile_and_a_rundir(tmp_path):
    collector = Collector(tmp_path, "--schemas", "example.proto", "--data-dir", "data")
    (rundir := tmp_path / "run").mkdir()
    (rundir / "example.proto").write_text(EXAMPLE)
    with daemon(collector, tmp_path / "pid", "--rundir", "run", "--logfile", str(tmp_path / "log")) as process:
        collector.send_udp(example(1, schema=False))
        collector.settle(1)
        assert counters(collector) == [1]
        assert collector.metric("process_resident_memory_bytes") > 0
        process.send_signal(1)
        wait_for(lambda: "Reload done" in (tmp_path / "log").read_text(), "the reload")
        assert "another collector is using" in refusal(Collector(tmp_path / "second", "--data-dir", rundir / "data"))
    assert stat.S_IMODE((rundir / "data").stat().st_mode) == 0o700
    assert not (tmp_path / "pid").exists()
    assert "Traceback" not in (tmp_path / "log").read_text()


def test_a_privileged_port_and_then_another_user():
    need(os.geteuid() == 0, "root, to change user")
    nobody = pwd.getpwnam("nobody")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o777)
        collector = Collector(Path(folder), "--port", 933)
        collector.port = 933
        collector.launcher += ["--uid", "nobody", "--gid", str(nobody.pw_gid)]
        with collector:
            collector.send_udp(example())
            collector.settle(1)
            assert collector.metric("pbtwist_rows_written_total") == 3
            process = psutil.Process(collector.process.pid)
            assert (set(process.uids()), set(process.gids())) == ({nobody.pw_uid}, {nobody.pw_gid})
            assert {path.lstat().st_uid for path in collector.data_dir.iterdir()} == {nobody.pw_uid}
            collector.stop()
        assert "Traceback" not in collector.log


@pytest.mark.parametrize("launcher", [["twist"], ["twistd", "-n", "--pidfile=", "--reactor", "poll"]], ids=" ".join)
def test_other_launchers_and_reactors(tmp_path, launcher):
    collector = Collector(tmp_path)
    collector.launcher = launcher
    with collector:
        assert works(collector)
        shown = collector.cli("shell", input="type(reactor).__name__").stdout
        assert ("'PollReactor'" in shown) == ("poll" in launcher)
        collector.stop()
    assert "Traceback" not in collector.log


def test_a_logger_of_ones_own_gets_structured_events(tmp_path):
    collector = Collector(tmp_path)
    collector.launcher += ["--logger", "pbtwist.logs.json_lines"]
    with collector:
        collector.send_udp(b"garbage")
        collector.wait_for_log('"reason": "malformed"')
    (event,) = [json.loads(line) for line in collector.log.splitlines() if "malformed" in line]
    assert (event["sender"], event["level"]) == ("127.0.0.1", "warn")
    assert event["message"].startswith("Rejected a message from 127.0.0.1")


def test_syslog(tmp_path):
    """The collector gets a /dev of its own, whose `log` is the test's socket."""
    need(os.geteuid() == 0 and shutil.which("unshare"), "root and unshare, to stand in for syslog")
    collector = Collector(tmp_path)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as syslog:
        (dev := tmp_path / "dev").mkdir()
        syslog.bind(str(dev / "log"))
        syslog.settimeout(60)
        devices = f"for n in null urandom; do touch {dev}/$n; mount --bind /dev/$n {dev}/$n; done"
        script = f'{devices}; mount --rbind {dev} /dev; exec "$@"'
        collector.launcher = [shutil.which("unshare"), "-m", "sh", "-c", script, "-", str(BIN / "twistd")]
        collector.launcher += ["-n", "--pidfile=", "--syslog", "--prefix", "pbtwist"]
        collector.spawn()
        try:
            line = next(line for line in iter(lambda: syslog.recv(4096), None) if b"Taking self-describing" in line)
        finally:
            collector.kill()
    assert b" pbtwist: " in line


def test_a_tac_file(tmp_path):
    collector = Collector(tmp_path)
    ports = f"port = {collector.port}\nmetrics = {collector.metrics_port}\napi.listen = {collector.api_port}\n"
    collector.config_file.write_text(f'interface = "127.0.0.1"\n{ports}')
    shutil.copy(ROOT / "examples" / "collector.tac", tmp_path)
    with (tmp_path / "collector.log").open("w") as log:
        collector.process = subprocess.Popen([BIN / "twistd", "-ny", "collector.tac"], cwd=tmp_path, stdout=log)
    try:
        collector.wait_for_log("Taking self-describing")
        assert works(collector)
    finally:
        collector.kill()


@pytest.mark.parametrize("which", ["udp", "tcp", "api_port", "metrics_port"])
def test_a_port_in_use(tmp_path, which):
    collector = Collector(tmp_path)
    collector.launcher = ["twistd", "--pidfile="]  # daemonised: the error must still reach the terminal
    port = getattr(collector, which, collector.port)
    with socket.socket(type=socket.SOCK_DGRAM if which == "udp" else socket.SOCK_STREAM) as taken:
        taken.bind(("127.0.0.1", port))
        if which != "udp":
            taken.listen()
        line = refusal(collector)
    assert str(port) in line
    assert line.endswith("Address already in use")


@pytest.mark.parametrize(
    ("flags", "config", "cause"),
    [
        ([], "prot = 1", "unknown setting `prot`"),
        (["--port", "70000"], "", "--port is '70000', and should be"),
        (["--schemas", "broken.proto"], "", "broken.proto:1:"),
        (["--metrics", "nonsense"], "", "--metrics is 'nonsense', and should be"),
    ],
)
def test_bad_settings(tmp_path, flags, config, cause):
    (tmp_path / "broken.proto").write_text("message {")
    assert cause in refusal(Collector(tmp_path, *flags, config=config))


@pytest.fixture(scope="module")
def used_folder(tmp_path_factory):
    with Collector(tmp_path_factory.mktemp("used")) as collector:
        assert works(collector)
        collector.stop()
    return collector.data_dir


def newer_journal(path):
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA user_version = 99")


def newer_store(path):
    with duckdb.connect(path) as db:
        db.execute("UPDATE format SET version = 99")


def overwrite_start(path):
    with path.open("r+b") as file:
        file.write(b"\xaa" * 9000)


def truncate(path):
    os.truncate(path, path.stat().st_size // 3)


@pytest.mark.parametrize(
    ("name", "harm", "cause"),
    [
        ("journal.sqlite", newer_journal, "format 99, from a newer pbtwist"),
        ("journal.sqlite", overwrite_start, "is damaged"),
        ("journal.sqlite", truncate, "is damaged"),
        ("rows.duckdb", newer_store, "format 99, from a newer pbtwist"),
        ("rows.duckdb", overwrite_start, "left as it is"),
        ("rows.duckdb", truncate, "left as it is"),
    ],
)
def test_a_newer_or_damaged_file_is_refused_and_left_alone(tmp_path, used_folder, name, harm, cause):
    collector = Collector(tmp_path)
    shutil.copytree(used_folder, collector.data_dir)
    harm(file := collector.data_dir / name)
    before = file.read_bytes()
    line = refusal(collector)
    assert str(file) in line
    assert cause in line
    assert file.read_bytes() == before
