import pytest

from pbtwist.config.settings import Config, TypeSettings
from pbtwist.wire.protofiles import load_pool, message_class
from testbed.decoder import Decoder
from testbed.vendor_messages import NOW_MS, elements, huawei
from tests.decoding.vendors import roles, tables

SCHEMA = """syntax = "proto3";
package huawei_ifm_x;
message IfmX { repeated Interface interface = 1; }
message Interface { string name = 1; uint64 receive_byte = 2; uint64 receiveByte = 3; }
"""
SENSOR, ROOT = "huawei-ifm-x:ifm-x/interface", "huawei_ifm_x.IfmX"


@pytest.fixture(scope="module")
def schema(tmp_path_factory):
    (path := tmp_path_factory.mktemp("huawei") / "ifm.proto").write_text(SCHEMA)
    return path


@pytest.fixture(scope="module")
def decode(schema):
    decoder = Decoder(Config(schemas=(schema,), types={ROOT: TypeSettings(path="odd:path")}))
    return lambda *messages: decoder.decode(*messages, kind="huawei")


@pytest.mark.parametrize("named", [(SENSOR, ""), ("other:path", ROOT), ("odd:path", "")])
def test_each_row_is_a_message_of_the_inner_type_with_its_own_time(decode, schema, named):
    inner = message_class(load_pool([schema]), ROOT)
    contents = [inner(interface=[{"name": name, "receiveByte": 7}]).SerializeToString() for name in "ab"]
    rows = {"content": contents[0], "timestamp": NOW_MS - 3}, {"content": contents[1]}
    result = decode(huawei(named[0], *rows, proto_path=named[1]))
    values = {"IfmX.node": "pe1", "receive_byte": 0, "receiveByte": 7}
    assert tables(result)[f"{ROOT}.interface"] == [values | {"name": name} for name in "ab"]
    assert [row.time - NOW_MS * 1000 for row in result.rows] == [-3000, 0, -3000, 0]
    assert roles(result, f"{ROOT}.interface") == {"IfmX.node": "K", "name": "F"}


def test_a_delete_is_a_row_of_the_table_that_its_path_leads_to(decode):
    result = decode(huawei(SENSOR, deletes=[{"path": {"node": elements("huawei-ifm-x:ifm-x/interface[name=a]")}}]))
    assert tables(result) == {f"{ROOT}.interface": [{"IfmX.node": "pe1", "name": "a", "deleted": True}]}
    assert str(result.parts[0].table) == f"StatTable.{ROOT}.{ROOT}.interface"


@pytest.mark.parametrize(
    ("message", "reason", "says"),
    [
        (b'{"node_id_str": "pe1"}', "wrong_encoding", "encoding gpb"),
        (huawei(SENSOR, encoding="JSON", data_str='{"row": []}'), "wrong_encoding", "encoding gpb"),
        (huawei("huawei-debug:debug/cpu", {"content": b""}), "unknown_type", "huawei_debug.Debug"),
        (huawei(SENSOR, except_desc="CPU overload"), "device_error", "CPU overload"),
        (huawei(SENSOR, {"content": b"\xff"}), "malformed", ROOT),
        (b"\x08\x01", "malformed", "not Huawei's"),
    ],
)
def test_a_reject_says_what_to_change(decode, message, reason, says):
    result = decode(good := huawei(SENSOR, {"content": b""}), message, good)
    assert result.reasons == {1: reason}
    assert says in result.refusals[1].detail
    assert [row.message for row in result.rows] == [0, 2]
