"""The image's scripts and files, run outside a container."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from testbed.collector import BIN, Collector, free_port, wait_for
from tests.support import ROOT
from tests.ves.support import documented, events, reach, send, values, wire

SCRIPTS = ROOT / "etc" / "hv-ves"


class Container(Collector):
    """Started by the image's entry point. Only the addresses that it listens on are narrowed."""

    def spawn(self):
        command = [SCRIPTS / "entry.sh", "-H", self.metrics_port, "--interface", "127.0.0.1"]
        with (self.folder / "collector.log").open("ab") as log:
            self.process = subprocess.Popen(list(map(str, command)), cwd="/", env=self.env, stdout=log, stderr=log)

    def probe(self):
        env = self.env | {"VESHV_HEALTH_CHECK_API_PORT": str(self.metrics_port)}
        return subprocess.run([SCRIPTS / "healthcheck.sh"], env=env, capture_output=True).returncode


@pytest.fixture
def container(tmp_path):
    container = Container(tmp_path)
    container.env = {
        "PATH": f"{BIN}:{os.defpath}",
        "TMPDIR": str(tmp_path),
        "PBTWIST_VOLUME": str(tmp_path / "volume"),
        "VESHV_CONFIGURATION_FILE": str(SCRIPTS / "base.json"),
        "CBS_CLIENT_CONFIG_PATH": str(tmp_path / "app.yaml"),
    }
    (tmp_path / "app.yaml").write_text(
        documented("yaml", "streams_publishes", "from-hv-ves.md").replace("6061", str(container.port))
    )
    return container


def test_it_publishes_from_a_volume_and_stops_on_sigterm(container, kafka, tmp_path):
    (tmp_path / "volume").mkdir()
    topic = kafka.create_topic()
    (tmp_path / "app.yaml").write_text((tmp_path / "app.yaml").read_text().replace("HV_VES_PERF3GPP", topic))
    container.env["KAFKA_BOOTSTRAP_SERVERS"] = kafka.address
    with container:
        assert container.probe() == 0
        send(container, wire(sent := events(10)))
        reach(container, 10, "hvves_messages_sent_total")
        assert container.stop() in (0, -15)
    assert container.probe() == 1
    assert values(kafka, topic) == sorted(sent)
    files = {file.name for file in (tmp_path / "volume" / "pbtwist-data").iterdir()}
    assert "journal.sqlite" in files
    assert not any("duckdb" in name for name in files)


def test_with_no_volume_the_journal_is_small_and_the_probe_passes_when_it_is_full(container):
    container.env["KAFKA_BOOTSTRAP_SERVERS"] = f"127.0.0.1:{free_port()}"
    with container, container.connect() as sock:
        assert "mount a volume" in container.log
        sock.settimeout(2)
        with pytest.raises(TimeoutError):
            for _ in range(200):
                sock.sendall(wire(events(1, size=1_000_000)))
        wait_for(lambda: container.health("ready") == 503, "readiness to fail")
        assert container.probe() == 0
        assert sum(file.stat().st_size for file in container.data_dir.iterdir()) < 128 << 20


def test_the_dockerfile_names_what_is_there_and_its_context_installs(tmp_path):
    text = (ROOT / "Dockerfile").read_text()
    sent = [line[1:] for line in (ROOT / ".dockerignore").read_text().split() if line.startswith("!")]
    for path in sent:
        (shutil.copytree if (ROOT / path).is_dir() else shutil.copy)(ROOT / path, tmp_path / path)
    arguments = re.search(r"^RUN pip (.*)", text, re.MULTILINE)[1].replace("/src", str(tmp_path)).split()
    install = [sys.executable, "-m", "pip", *arguments, "--no-deps", "--target", tmp_path / "site"]
    subprocess.run(install, check=True, capture_output=True)
    installed = ("twisted/plugins/pbcollector.py", "pbtwist/wire/ves.desc", "pbtwist/protos/VesEvent.proto")
    assert all((tmp_path / "site" / file).is_file() for file in installed)

    copied = {}
    for *sources, folder in (line.split() for line in re.findall(r"^COPY (etc/.*)", text, re.MULTILINE)):
        assert all(source.startswith(tuple(sent)) for source in sources)
        copied |= {folder + source.rpartition("/")[2]: ROOT / source for source in sources}
    (entry,) = json.loads(re.search(r"^ENTRYPOINT (.*)", text, re.MULTILINE)[1])
    assert os.access(copied[entry], os.X_OK)
    assert os.access(copied["/opt/ves-hv-collector/healthcheck.sh"], os.X_OK)
    assert copied[re.search(r"CONFIGURATION_FILE:-(.*)}", copied[entry].read_text())[1]].is_file()
    assert re.search(r"^USER [1-9]", text, re.MULTILINE)
