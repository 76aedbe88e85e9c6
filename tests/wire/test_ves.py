from google.protobuf.descriptor_pb2 import FileDescriptorSet

from pbtwist.wire.protofiles import compile_protos
from tests.support import ROOT

SHIPPED = "pbtwist/wire/ves.desc"
SOURCES = ("VesEvent.proto", "Perf3gppFields.proto")
RENEW = f"python -m grpc_tools.protoc -Iprotos --include_imports -o{SHIPPED} {' '.join(SOURCES)}"


def test_the_shipped_descriptors_match_the_proto_files():
    """Parsed descriptors are compared, so a change of comments, layout or byte order does not count."""
    shipped = FileDescriptorSet.FromString((ROOT / SHIPPED).read_bytes())
    compiled = compile_protos([ROOT / "protos" / name for name in SOURCES])
    assert {file.name: file for file in shipped.file} == {file.name: file for file in compiled.file}, (
        f"{SHIPPED} is out of date. In the repository's root, run: {RENEW}"
    )
