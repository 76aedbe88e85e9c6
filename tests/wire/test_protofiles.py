"""These fail if protoc or protobuf changes the words that `wire.protofiles` depends on."""

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from pbtwist.core.errors import SetupError
from pbtwist.wire.protofiles import build_pool, compile_protos, load_pool


@pytest.mark.parametrize(
    "warned_of", ["message A {}", 'syntax = "proto3"; import "google/protobuf/any.proto";'], ids=["syntax", "import"]
)
def test_a_warning_does_not_hide_protocs_error(tmp_path, warned_of):
    (tmp_path / "a.proto").write_text(warned_of)
    (tmp_path / "b.proto").write_text('syntax = "proto3"; message B { Nope n = 1; }')
    with pytest.raises(SetupError, match=r'b\.proto:1:\d+: "Nope" is not defined'):
        compile_protos([tmp_path])


def test_protobufs_preamble_is_cut_from_its_error():
    with pytest.raises(ValueError, match=r"^duplicate symbol 'A'"):
        build_pool([FileDescriptorProto(name=name, message_type=[{"name": "A"}]) for name in "ab"])


def test_lines_may_end_in_a_carriage_return_alone_also_in_an_import(tmp_path):
    (tmp_path / "base.proto").write_bytes(b'// Base\rsyntax = "proto3";\rmessage Base { // one\r  int32 n = 1;\r}\r')
    (top := tmp_path / "top.proto").write_bytes(
        b'// Top\rimport public "base.proto";\rmessage Top { optional Base b = 1; }'
    )
    assert list(load_pool([top]).FindMessageTypeByName("Top").fields[0].message_type.fields_by_name) == ["n"]
    top.write_bytes(b"// Top\r\rmessage {")
    with pytest.raises(SetupError, match=f"{top}:3:"):
        load_pool([top])
