"""Folders of schemas load as vendors publish them, and the settings for their types apply."""

import pytest
from twisted.logger import capturedLogs, formatEvent

from pbtwist.config.listen import Listen
from pbtwist.config.settings import Config, TypeSettings
from pbtwist.core.errors import SetupError
from pbtwist.decoding.library import Library
from testbed.decoder import ARRIVAL, Decoder
from tests.support import proto

TOP = """syntax = "proto2";
message Stream { optional string system = 1; optional Sensors sensors = 2; }
message Sensors { extensions 1 to max; }
"""


def sensor(name, number, message="Stats", field="n"):
    return f"""syntax = "proto2"; import "top.proto";
    message {message} {{ optional uint32 {field} = 1; optional Kind{message} kind = 2; }}
    enum Kind{message} {{ A{message} = 0; }}
    extend Sensors {{ optional {message} {name} = {number}; }}"""


def stream(*numbers):
    """Each of these sensors has the value 7 in its field 1."""
    sensors = b"".join(bytes([number << 3 | 2, 2, 8, 7]) for number in numbers)
    return bytes([0x12, len(sensors)]) + sensors


def write(folder, **files):
    folder.mkdir(exist_ok=True)
    for name, text in files.items():
        (folder / f"{name}.proto").write_bytes(text if isinstance(text, bytes) else text.encode())
    return folder


def values(decoder, data, kind="bare:Stream"):
    result = decoder.decode(data, kind=kind)
    assert not result.refusals
    return {name.partition(".")[2]: value for row in result.rows for name, value in row.values.items()}


def test_sensors_that_clash_stop_nothing_else(tmp_path):
    folder = write(
        tmp_path,
        top=TOP,
        ports=sensor("ports", 3),
        ports_copy=sensor("ports", 3).replace("\n", "\r\n").encode("utf-8-sig"),
        queues=sensor("queues", 4, field="depth"),  # It defines Stats too.
        fans=sensor("fans", 5, "Fan"),
        lamps=sensor("lamps", 5, "Lamp"),
        typo=sensor("typo", 6, "Typo").replace("uint32", "unit32"),
        above_typo='syntax = "proto2"; import "typo.proto";',
        lacking='syntax = "proto2"; import "gone.proto";',
        wide=TOP.encode("utf-16"),
    )
    (folder / "notes.pb").write_text("not a descriptor set")
    decoder = Decoder(Config(schemas=(folder,), listen=(Listen(udp=1, type="Stream"),)))
    with capturedLogs() as logs:
        assert values(decoder, stream(3, 4, 5, 6)) == {"sensors.ports.n": 7, "sensors.queues.depth": 7}
    contested, unknown = map(formatEvent, logs)
    assert f"number 5 is claimed by both fans in {folder}/fans.proto and lamps in {folder}/lamps.proto" in contested
    assert "number 6." in unknown

    notes = "\n".join(decoder.schemas.library.notes).replace(f"{folder}/", "")
    assert 'typo.proto is left out: typo.proto:2:29: "unit32" is not defined' in notes
    assert "above_typo.proto is left out: typo.proto:2" in notes
    assert 'lacking.proto is left out: lacking.proto:1:20: Import "gone.proto" was not found' in notes
    assert "wide.proto is left out" in notes
    assert "notes.pb is left out" in notes
    assert "queues.proto defines Stats again; that name means the one in ports.proto" in notes
    assert "field 5 of Sensors is claimed by both fans in fans.proto and lamps in lamps.proto" in notes

    decoder.schemas.library = Library(decoder.schemas.library.saved)
    assert values(decoder, stream(3, 4, 5)) == {"sensors.ports.n": 7, "sensors.queues.depth": 7}


def test_names_that_are_alike_in_json_are_no_fault(tmp_path):
    speeds = "enum Speed { Speed_10M = 0; Speed_10m = 1; }"
    folder = write(
        tmp_path,
        base=f'syntax = "proto3"; message B {{ {speeds} Speed if_speed = 1; uint32 ifSpeed = 2; uint32 IfSpeed = 3; }}',
        user='syntax = "proto3"; import "base.proto"; message U {B b = 1; uint32 a_b = 2; oneof o {uint32 aB = 3;}}',
    )
    decoder = Decoder(Config(schemas=(folder,)))
    assert decoder.schemas.library.notes == []
    expected = {"a_b": 0, "aB": 3, "b.if_speed": "Speed_10m", "b.ifSpeed": 2, "b.IfSpeed": 0}
    assert values(decoder, b"\x0a\x04\x08\x01\x10\x02\x18\x03", "bare:U") == expected


def test_folders_see_one_another_and_each_uses_its_own_files(tmp_path):
    def folder(name, field, **more):
        telemetry = f'syntax = "proto3"; message Telemetry {{ uint32 {field} = 1; }}'
        user = f'syntax = "proto3"; import "telemetry.proto"; message {name} {{ Telemetry t = 1; }}'
        return write(tmp_path / name, telemetry=telemetry, user=user, **more)

    first = folder("A", "a", top=TOP, ports=sensor("ports", 3))
    second = folder("B", "b", ports=sensor("ports", 3, field="renamed"), fans=sensor("fans", 5, "Fan"))
    own = Listen(udp=1, type="Telemetry", schemas=(second,))
    decoder = Decoder(Config(schemas=(first, second), listen=(own,)))
    assert decoder.schemas.library.notes == []
    assert values(decoder, b"\x0a\x02\x08\x01", "bare:A") == {"t.a": 1}
    assert values(decoder, b"\x0a\x02\x08\x01", "bare:B") == {"t.b": 1}
    assert values(decoder, b"\x08\x01", "bare:Telemetry") == {"a": 1}
    assert values(decoder, b"\x08\x01", own.kind) == {"b": 1}
    assert values(decoder, b"\x08\x01", "bare:Telemetry@udp/2") == {"a": 1}
    assert values(decoder, stream(3, 5)) == {"sensors.ports.n": 7, "sensors.fans.n": 7}
    assert values(decoder, stream(3, 5), f"bare:Stream@{own.name}") == {"sensors.ports.renamed": 7, "sensors.fans.n": 7}


def test_a_start_fails_if_what_is_named_is_broken(tmp_path):
    folder = write(tmp_path, a="nonsense", good="message Good {}", top=TOP.replace("string", "text"))
    with pytest.raises(SetupError, match=r'takes Stream, .*top\.proto is left out: .*"text" is not defined'):
        Library.load(Config(schemas=(folder,), listen=(Listen(udp=1, type="Stream"),)))
    with pytest.raises(SetupError, match=r'"text" is not defined'):
        Library.load(Config(schemas=(folder / "good.proto", folder / "top.proto")))


def test_settings_under_a_short_name_get_the_type_that_was_meant_named(tmp_path):
    source = 'syntax = "proto3"; package acme; message Stats { uint32 n = 1; }'
    types, advice = {"Stats": TypeSettings(keys=("n",))}, 'if that is meant, write [types."acme.Stats"]'
    (note,) = Library.load(Config(schemas=(write(tmp_path, stats=source),), types=types)).notes
    assert advice in note
    with capturedLogs() as logs:
        Decoder(Config(types=types)).decode(proto(source).envelope("acme.Stats", {"n": 1}))
    assert [advice in formatEvent(each) for each in logs] == [True]


@pytest.mark.parametrize("path", ["samples.at", "samples.clock.at"])
def test_each_entry_gets_its_own_time(tmp_path, path):
    source = """syntax = "proto3";
    message M { repeated Sample samples = 1; }
    message Sample { Part before = 1; uint64 at = 2; Clock clock = 3; repeated Part parts = 4; }
    message Clock { uint64 at = 1; } message Part { uint32 n = 1; }"""
    times = [1_700_000_000, 1_700_000_060]
    samples = [{"before": {}, "at": time, "clock": {"at": time}, "parts": [{}, {}]} for time in times]
    decoder = Decoder(Config(schemas=(write(tmp_path, m=source),), types={"M": TypeSettings(time=path)}))
    messages = proto(source)["M"](samples=samples).SerializeToString(), b"\x0a\0"
    found = {}
    for row in decoder.decode(*messages, kind="bare:M").rows:
        found.setdefault((row.message, row.table), []).append(row.time if row.message else row.time // 10**6)
    assert found == {
        (0, "M"): times[:1],
        **dict.fromkeys([(0, "M.samples"), (0, "M.samples.before"), (0, "M.samples.clock")], times),
        (0, "M.samples.parts"): sorted(times * 2),
        **dict.fromkeys([(1, "M"), (1, "M.samples")], [ARRIVAL]),  # noqa: RUF024
    }
