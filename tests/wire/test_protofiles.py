"""These fail if protoc or protobuf changes the words that `wire.protofiles` depends on."""

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from pbtwist.core.errors import SetupError
from pbtwist.wire.protofiles import build_pool, compile_protos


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
