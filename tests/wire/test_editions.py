"""Edition 2024 can import a file for its options alone, which protobuf then doesn't count among the imports."""

import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorSet

from pbtwist.config.settings import Config
from pbtwist.wire.envelope import Envelope
from pbtwist.wire.protofiles import compile_protos, load_pool, message_class
from testbed.decoder import Decoder

CARDS = """edition = "2024";
import option "telemetry_options.proto";
option features.message_encoding = DELIMITED;
export message Cards {
  local message Card { uint32 bay = 1 [(pbtwist.telemetry_options).is_key = true]; uint64 octets = 2; }
  repeated Card cards = 1;
}
"""


@pytest.fixture
def source(tmp_path):
    (tmp_path / "cards.proto").write_text(CARDS)
    return tmp_path / "cards.proto"


@pytest.fixture
def cards(source):
    return message_class(load_pool([source]), "Cards")(cards=[{"bay": 3, "octets": 5}])


def tags_by(schema, cards):
    envelope = Envelope(timestamp=1, type_name=b"Cards", message_data=cards.SerializeToString())
    (row,) = [row for row in Decoder(Config(schemas=(schema,))).decode(envelope.SerializeToString()).rows if row.values]
    assert row.values == {"Cards.cards.bay": 3, "Cards.cards.octets": 5}
    return row.tags


def test_a_key_is_marked_through_an_import_of_options(source, cards):
    assert tags_by(source, cards) == {"Cards.cards.bay"}


def test_a_descriptor_set_may_lack_such_an_import(source, cards):
    own = FileDescriptorSet(file=[file for file in compile_protos([source]).file if file.name == source.name])
    (alone := source.with_suffix(".desc")).write_bytes(own.SerializeToString())
    assert not tags_by(alone, cards)
