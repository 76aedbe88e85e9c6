from google.protobuf.descriptor_pb2 import FileDescriptorSet

from pbtwist.wire.protofiles import compile_protos
from tests.support import ROOT

SHIPPED = "pbtwist/wire/vendors.desc"
SOURCES = ("cisco_telemetry.proto", "huawei_telemetry.proto", "gnmi_subscribe.proto")
RENEW = f"python -m grpc_tools.protoc -Iprotos --include_imports -o{SHIPPED} {' '.join(SOURCES)}"


def test_the_shipped_descriptors_match_the_proto_files():
    shipped = FileDescriptorSet.FromString((ROOT / SHIPPED).read_bytes())
    compiled = compile_protos([ROOT / "protos" / name for name in SOURCES])
    assert {file.name: file for file in shipped.file} == {file.name: file for file in compiled.file}, (
        f"{SHIPPED} is out of date. In the repository's root, run: {RENEW}"
    )
