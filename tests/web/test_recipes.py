"""Each recipe in docs/recipes.md, and each example in docs/sql.md, run as it stands on both stores."""

import json
import os
import re
import subprocess
import time

import pytest

from pbtwist.client import Sender, sql
from pbtwist.sending.event_sender import EventSender
from testbed.collector import Collector, free_port
from tests.support import ROOT
from tests.web.recipe_data import World

RECIPES, SQL = ((ROOT / "docs" / name).read_text() for name in ("recipes.md", "sql.md"))
SECTIONS = dict(re.findall(r"^### (.*?)\n(.*?)(?=^##|\Z)", RECIPES, re.M | re.S))


def blocks(text, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.M | re.S)


@pytest.fixture(scope="module", params=["embedded", "cassandra"])
def collector(request, tmp_path_factory):
    flags = request.getfixturevalue("cassandra").flags() if request.param == "cassandra" else []
    folder, ves = tmp_path_factory.mktemp("recipes"), free_port()
    (folder / "inventory.csv").write_text(*blocks(RECIPES, "csv"), encoding="utf-8-sig", newline="\r\n")
    with Collector(folder, *flags, "--ves-port", ves, config=blocks(RECIPES, "toml")[0]) as collector:
        collector.world = world = World(int(time.time()), *blocks(RECIPES, "proto"))
        with Sender(f"127.0.0.1:{collector.port}") as sender, EventSender(f"127.0.0.1:{ves}") as station:
            for message, seconds in world.messages:
                sender.send(message, seconds * 10**6)
            for event in world.events:
                station.send(event)
        collector.settle(len(world.messages) + len(world.events), timeout=120)
        yield collector


def shell(collector, script):
    env = os.environ | {"PBTWIST_API": collector.api, "PATH": f"{collector.bin}:{os.environ['PATH']}"}
    script = script.replace("http://127.0.0.1:8081", collector.api)
    result = subprocess.run(["bash", "-ec", script], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("heading", SECTIONS)
def test_a_recipe(collector, heading, monkeypatch):
    ((language, text),) = re.findall(r"^```(sql|sh|python)\n(.*?)\n```", SECTIONS[heading], re.M | re.S)
    monkeypatch.setenv("PBTWIST_API", collector.api)
    if language == "sh":
        rows = list(map(json.loads, shell(collector, f"{text} --format json").splitlines()))
    elif language == "sql":
        rows = sql(text).to_pylist()
    else:
        exec(text, names := {})
        rows = (frame := names["frame"]).to_dict("records")
        assert (len(re.split(r"\n+", text)), frame.increase.dtype, frame["T"].dt.second.max()) == (2, "int64", 0)

    def labels(row):
        return [
            str(each.timestamp() if hasattr(each, "tzinfo") else each) for each in row if not isinstance(each, float)
        ]

    rows, expected = [tuple(row.values()) for row in rows], collector.world.answers[heading]
    if not re.search("fullest|slowest", heading):  # Only rankings have one right order.
        rows, expected = sorted(rows, key=labels), sorted(expected, key=labels)
    assert len(expected) > 1
    assert rows == [tuple(pytest.approx(v, rel=1e-9) if isinstance(v, float) else v for v in row) for row in expected]


def test_the_other_examples_give_answers(collector):
    for text in blocks(SQL, "sql"):
        assert len(sql(text, collector.api)) >= 5
    for command in re.split(r"^(?=pbtwist|curl|echo)", "".join(blocks(SQL, "sh")), flags=re.M)[1:]:
        assert re.search("ams-edge1|in_octets", shell(collector, command)), command


def test_a_timestamp_field_is_a_timestamp(collector):
    started = [
        span.started.ToMicroseconds() for each, _ in collector.world.messages for span in getattr(each, "spans", ())
    ]
    (found,) = sql(
        "SELECT epoch_us(max(started)) FROM spans WHERE started < now() + INTERVAL 1 DAY", collector.api
    ).columns
    assert found.to_pylist() == [max(started)]
