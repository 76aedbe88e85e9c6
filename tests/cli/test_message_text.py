import json
import math
import random

import pytest
from google.protobuf import json_format

from pbtwist.cli.message_text import parse_messages
from tests.support import proto

SOURCE = """syntax = "proto2";
import "google/protobuf/any.proto"; import "google/protobuf/timestamp.proto"; import "google/protobuf/struct.proto";
import "google/protobuf/wrappers.proto";
enum LinkState { LINK_STATE_UNKNOWN = 0; LINK_STATE_UP = 1; DOWN = 2; Down = 3; TESTING = 4; }
message Port {
  optional string name = 1; optional uint64 in_octets = 2; optional LinkState state = 3; optional bool on = 4;
  optional google.protobuf.Timestamp at = 5; optional bytes mac = 6; optional double power = 7;
  repeated Port lanes = 8; map<string, LinkState> peers = 9; optional google.protobuf.Any more = 10;
  optional google.protobuf.Struct free = 11; optional google.protobuf.BoolValue maybe = 12; extensions 100 to 101;
}
extend Port { optional LinkState wanted = 100; }
"""
UP, NOON = "LINK_STATE_UP", "2026-05-18T12:00:00Z"
PORT, TIME = "type.googleapis.com/Port", "type.googleapis.com/google.protobuf.Timestamp"


def parse(text):
    return list(parse_messages(text, proto(SOURCE)["Port"]))


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"state": "up", "on": "True", "maybe": "false"}, {"state": UP, "on": True, "maybe": False}),
        ({"state": "testing", "lanes": [{"state": "Link state up"}]}, {"state": "TESTING", "lanes": [{"state": UP}]}),
        ({"peers": {"up": "Up"}, "[wanted]": "up"}, {"peers": {"up": UP}, "[wanted]": UP}),
        ({"more": {"@type": PORT, "state": "up"}}, {"more": {"@type": PORT, "state": UP}}),
        ({"more": {"@type": TIME, "value": "2026-05-18 12:00Z"}}, {"more": {"@type": TIME, "value": NOON}}),
        ({"at": "2026-05-18 12:00:00+0000"}, {"at": NOON}),
        ({"at": "2026-05-18 12:00:00 UTC"}, {"at": NOON}),
        ({"at": "20260518t140000+02"}, {"at": NOON}),
        ({"at": "2026-05-18 06:30:00,123456789 -0530"}, {"at": "2026-05-18T12:00:00.123456789Z"}),
        ({"power": -math.inf, "mac": "_-8", "name": None}, {"power": "-Infinity", "mac": "/+8="}),
        ({"free": {"state": "up", "at": None}}, {"free": {"state": "up", "at": None}}),
    ],
)
def test_spellings(written, meant):
    schema = proto(SOURCE)
    assert parse(json.dumps(written)) == [json_format.ParseDict(meant, schema["Port"](), descriptor_pool=schema.pool)]


def test_a_large_counter_with_a_fraction_stays_exact():
    assert parse('{"in_octets": 9007199254740993.0}')[0].in_octets == 2**53 + 1


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('[{"name": "a"}, null]', "line 1 column 17: a message must be an object, not null"),
        ("[null]", "line 1 column 2: a message must be an object"),
        ('{"name": "a"}\n\n{"in_octets": "many"}', "line 3 column 1: .*in_octets"),
        ('[\n {},\n {"lanes": [[]]}\n]', "line 3 column 2: lanes must be an object"),
        ('{}\n{"name": }', "line 2 column 10: Expecting value"),
        ("[{}, {}", "line 1 column 8"),
        ("# nothing yet\n", "only comments"),
        (" \n", "empty"),
        ('{}\n{"lanes": [{"name": "a", "name": "b"}]}', 'line 2 column 1: the key "name" is given twice'),
        ('{"in_octets": 1, "inOctets": 2}', "are the same field"),
        ('name: "a"\nname: "b"', "line 2 column"),
        ('{"state": "down"}', "state is one of LINK_STATE_UNKNOWN"),
        ('{"state": 1.5}', "can't be 1.5"),
        ('{"power": true}', "can't be true"),
        ('{"power": 1e999}', "too large"),
        ('{"at": "2026-05-18 12:00:00"}', "at needs a date, a time and its zone"),
        ('{"at": "2026-05-18"}', "at needs"),
        ('{"mac": "00:1b:44:11:3a:b7"}', "base64"),
        pytest.param('{"lanes": [' * 5000, "nested too deeply", id="deep JSON"),
        pytest.param("lanes {" * 5000, "nested too deeply|too deep", id="deep text"),
    ],
)
def test_a_mistake_is_named_and_placed(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse(text)


def test_comments_and_lists_between_messages():
    text = '# ports\n[{"name": "#"}, // the first\n{"name": "//"},]\n[] {"name": "c"},\n'
    assert [each.name for each in parse(text)] == ["#", "//", "c"]
    assert len(parse("# text format\n[wanted]: DOWN")) == 1


def test_any_json_is_read_or_refused_in_words():
    dice = random.Random(1)
    keys = [*proto(SOURCE)["Port"].DESCRIPTOR.fields_by_name, "[wanted]", "@type", "value", "\ud800"]
    leaves = [None, True, -1, 2**70, 10**400, 0.5, math.nan, math.inf, "", "up", "\ud800", NOON, PORT, TIME]

    def value(depth):
        shape = dice.randrange(4) if depth else 0
        if shape == 1:
            return [value(depth - 1) for _ in range(dice.randrange(2))]
        return {dice.choice(keys): value(depth - 1)} if shape == 2 else dice.choice(leaves)

    refused = 0
    for _ in range(5000):
        try:
            parse(json.dumps({dice.choice(keys): value(3)}))
        except ValueError as error:
            assert "line 1" in str(error)
            refused += 1
    assert 0 < refused < 5000
