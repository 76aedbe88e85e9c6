"""Provides the class of protos/envelope.proto's message.

Its schema and its type's name are declared as bytes here. That is the same on the wire, and spares parsing the schema
for every message.
"""

from google.protobuf.descriptor_pb2 import FieldDescriptorProto as Field
from google.protobuf.descriptor_pb2 import FileDescriptorProto

from pbtwist.wire.protofiles import build_pool, message_class

_FILE = FileDescriptorProto(name="envelope.proto")
_FILE.message_type.add(
    name="Envelope",
    field=[
        Field(name="timestamp", number=1, type=Field.TYPE_UINT64, label=Field.LABEL_OPTIONAL),
        Field(name="proto_files", number=2, type=Field.TYPE_BYTES, label=Field.LABEL_OPTIONAL),
        Field(name="type_name", number=3, type=Field.TYPE_BYTES, label=Field.LABEL_OPTIONAL),
        Field(name="message_data", number=4, type=Field.TYPE_BYTES, label=Field.LABEL_OPTIONAL),
        Field(name="schema_id", number=5, type=Field.TYPE_FIXED64, label=Field.LABEL_OPTIONAL),
    ],
)
Envelope = message_class(build_pool([_FILE]), "Envelope")
