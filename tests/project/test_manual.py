"""The README and the manual's general pages, run as they are written."""

import json
import os
import re
import shutil
import signal
import subprocess
import threading
from contextlib import contextmanager

import pytest

from pbtwist.config.settings import load_config
from pbtwist.options import Options
from testbed.collector import BIN, Collector, free_port, wait_for
from testbed.decoder import Decoder
from tests.examples import example
from tests.support import ROOT, proto


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def shell(collector, script, *command):
    environment = os.environ | {
        "PATH": f"{BIN}:{os.environ['PATH']}",
        "PBTWIST_API": collector.api,
        "PBTWIST_TO": f"127.0.0.1:{collector.port}",
    }
    result = subprocess.run(
        [*(command or ["bash", "-ec"]), script], cwd=collector.folder, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_the_readme(start, tmp_path):
    (tmp_path / ".venv").symlink_to(BIN.parent)
    collector = start()
    (script,) = blocks("README.md", "sh")
    sending, asking = script.split("sleep 2\n")
    shell(collector, sending)
    collector.settle(1)
    assert re.search(r"web1\W.*3", shell(collector, asking))


def test_compaction(start):
    collector = start()
    collector.send_tcp(example())
    (script,) = blocks("docs/compaction.md", "sh")
    assert shell(collector, script) == "Rewrote 3 rows\n"


def test_make_run(tmp_path):
    api = free_port()
    flags = f"FLAGS=--port {free_port()} --api {api} --metrics off --data-dir {tmp_path}/data"
    command = ["make", "--old-file", f"{BIN.parent}/installed", f"VENV={BIN.parent}", "run", flags]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, start_new_session=True) as make:
        try:
            assert any(f"Charts:   http://127.0.0.1:{api}/" in line for line in make.stdout)
            query = next(line for line in make.stdout if "pbtwist query" in line)
            wait_for(lambda: "xe-0/0/3" in subprocess.getoutput(f"cd {ROOT}; {query}"), "the demo's rows", 60, 0.5)
        finally:
            os.killpg(make.pid, signal.SIGINT)
        assert "Server Shut Down" in make.stdout.read()


def test_sending_and_bare_messages(start, tmp_path):
    page, bare = "docs/sending.md", str(free_port())
    (tmp_path / "stats.proto").write_text(blocks(page, "proto")[0])
    collector = start(config=blocks("docs/schemas.md", "toml")[0].replace("50000", bare))
    shell(collector, "".join(blocks(page, "sh") + blocks("docs/schemas.md", "sh")).replace("50000", bare))
    shell(collector, blocks(page, "python")[0].replace("3333", str(collector.port)), BIN / "python", "-c")
    collector.settle(6)
    assert sorted(row["name"] for row in collector.query("Stats.Stats", "name")) == [f"web{n}" for n in range(1, 7)]


def test_rows():
    page = "docs/rows.md"
    (row,) = [proto(blocks(page, "proto")[0]).envelope("Router", json.loads(text)) for text in blocks(page, "json")]
    made = [
        (f"StatTable.Router.{each.table}", " ".join(f"{name}={value}" for name, value in each.values.items()))
        for each in Decoder().decode(row).rows
    ]
    assert made == re.findall(r"^\| `(StatTable\S+)` \| `(.*)` \|$", (ROOT / page).read_text(), re.M)


def test_configuration(start):
    page = "docs/configuration.md"
    collector = start(config=blocks(page, "toml")[0] + blocks("docs/rows.md", "toml")[0])
    assert "ok " in shell(collector, blocks(page, "sh")[0])
    flags = set(re.findall(r"^\| `--([\w-]+)", (ROOT / page).read_text(), re.M))
    assert flags == {option.rstrip("=") for option in Options().longOpt} - {"help", "version"}


@contextmanager
def traffic(collector):
    stop = threading.Event()

    def send():
        for _ in range(600):
            collector.send_udp(example())
            if stop.wait(0.2):
                return

    (sender := threading.Thread(target=send)).start()
    try:
        yield
    finally:
        stop.set()
        sender.join()


def test_troubleshooting_and_the_prompt(start):
    collector = start()
    collector.send_udp(b"garbage")
    collector.settle(1)
    with traffic(collector):
        output = shell(collector, "".join(blocks("docs/troubleshooting.md", "sh") + blocks("docs/operations.md", "sh")))
    assert all(text in output for text in ("messages/s", "tm_name=TestMessage", "malformed", "Backlog(messages="))
    assert (collector.folder / "message.bin").read_bytes() == b"garbage"


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    text = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_a_dialect_a_source_and_a_sink_each_take_one_file_and_one_line(tmp_path):
    page = "docs/architecture.md"
    shutil.copytree(ROOT / "pbtwist", package := tmp_path / "source" / "pbtwist")
    modules = {"decoding.dialects.words": "Words", "sources.lines": "FileSource", "sinks.copying": "CopySink"}
    for module, code in zip(modules, blocks(page, "python"), strict=True):
        package.joinpath(*module.split(".")).with_suffix(".py").write_text(code)
    dialect, source, sink = re.findall(r"Its line is `(.*?)`", (ROOT / page).read_text())
    imports = "".join(f"from pbtwist.{module} import {name}\n" for module, name in modules.items())
    tap = (package / "tap.py").read_text().replace('"bare": Bare()', f'"bare": Bare(), {dialect}')
    last = "\n        yield self.reloader"
    (package / "tap.py").write_text(imports + tap.replace(last, f"\n        {sink}\n        {source}{last}"))

    (lines := tmp_path / "lines.txt").write_text("a 1\nnonsense\n")
    config = f'[[listen]]\nudp = {(port := free_port())}\nformat = "words"'
    with Collector(tmp_path, config=config, env={"PYTHONPATH": str(package.parent)}) as collector:
        collector.settle(2)
        collector.settle(2, "copy")
        collector.kill()
        lines.write_text("a 1\nnonsense\nb 2.5\n")
        collector.start().send_udp(b"c 3", port=port)
        collector.settle(2)
        collector.settle(1, "copy")
        rows = collector.query("words.words", "file", "name", "SUM(value)")
        assert sorted(tuple(row.values()) for row in rows) == [
            ("", "c", 3),
            ("lines.txt", "a", 1),
            ("lines.txt", "b", 2.5),
        ]
        assert "a name and a number" in collector.cli("rejects").stdout
    assert (tmp_path / "copy.txt").read_text() == lines.read_text()


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\(docs/(.*?)\) \|", (ROOT / "README.md").read_text(), re.M)
    assert set(listed) == {page.name for page in ROOT.glob("docs/*.md")}


def test_the_settings_for_kafka_load(tmp_path):
    (tmp_path / "protos").mkdir()
    loaded = []
    for text in blocks("docs/kafka.md", "toml"):
        (tmp_path / "pbtwist.toml").write_text(text)
        loaded.append(load_config(tmp_path / "pbtwist.toml"))
    relay, consumer, others = loaded
    assert relay.publish == relay.listen[0].publish == consumer.consume[0].topic
    assert [each.topic for each in others.consume] == ["orders", "HV_VES_PERF3GPP"]
