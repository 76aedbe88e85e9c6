import shlex
from itertools import pairwise

import pytest

from testbed.collector import Collector, free_port, len32
from tests.examples import EXAMPLE, counters, example
from tests.support import proto

TYPED = ("--proto", "example.proto", "--type", "TestMessage")


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    folder, bare = tmp_path_factory.mktemp("send"), free_port()
    (folder / "example.proto").write_text(EXAMPLE)
    with Collector(
        folder, "--schemas", ".", config=f'[[listen]]\ntcp = {bare}\nframing = "varint"\ntype = "TestMessage"'
    ) as c:
        c.bare = bare
        yield c


def send(collector, *arguments, **options):
    return collector.cli("send", "--to", f"127.0.0.1:{collector.port}", *arguments, **options)


def test_every_form_of_input(collector):
    files = {
        "lines.json": b'\xef\xbb\xbf{"tm_name": "n", "tmCounter": 3}\r\n\r\n[{"tm_name": "n", "tm_counter": "4"}]\r\n',
        "payload.bin": proto(EXAMPLE)["TestMessage"](tm_name="n", tm_counter=6).SerializeToString(),
        "envelopes.LEN32": len32([example(7), example(8)]),
    }
    for name, data in files.items():
        (collector.folder / name).write_bytes(data)
    results = [
        send(collector, *TYPED, '{"tm_name": "n", "tm_counter": 1}', 'tm_name: "n" tm_counter: 2', "lines.json"),
        send(collector, *TYPED, input='# a comment\ntm_name: "n"\ntm_counter: 5\n'),
        send(collector, *TYPED, "--raw", "payload.bin"),
        send(collector, "envelopes.LEN32"),
        send(
            collector,
            *TYPED,
            "--bare",
            "--framing",
            "varint",
            "--to",
            f"127.0.0.1:{collector.bare}",
            'tm_name: "" tm_counter: 9',
        ),
    ]
    assert [result.returncode for result in results] == [0] * 5, results
    collector.settle(9)
    assert sorted(counters(collector)) == list(range(1, 10))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([*TYPED, '{"tm_name": "n"}', '{"nope": 1}'], 'no field named "nope"'),
        ([*TYPED, '{"tm_counter": 1}'], "required fields are missing: tm_name"),
        ([*TYPED, '{"tm_name": }'], "line 1 column 13"),
        ([*TYPED[:3], "Test", "{}"], "which has: TestMessageInner, TestMessage"),
        (["missing.bin"], "can't read missing.bin"),
    ],
)
def test_a_mistake_sends_nothing(collector, arguments, cause):
    before = collector.metric("pbtwist_bytes_received_total")
    result = send(collector, *arguments)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert cause in result.stderr
    assert collector.metric("pbtwist_bytes_received_total") == before


def test_the_demo_and_the_query_that_it_suggests(start):
    collector = start()
    result = collector.cli("demo", "--to", f"127.0.0.1:{collector.port}", "--history", 60, "--count", 1)
    collector.settle(5 * 31)
    suggested = shlex.split(result.stderr.splitlines()[-1])
    assert collector.cli(*suggested[1:]).stdout.count("-edge1") == 5
    rates = [
        row["RATE(out_octets)"] for row in collector.query("demo.Router.demo.Router.ports", "name", "RATE(out_octets)")
    ]
    assert len(rates) == 5
    assert all(1e8 < rate < 5e9 for rate in rates)
    times = sorted(row["T"] for row in collector.query("demo.Router.demo.Router", "T"))
    assert [later - earlier for earlier, later in pairwise(times)] == pytest.approx([400_000] * (5 * 31 - 1), abs=2)
