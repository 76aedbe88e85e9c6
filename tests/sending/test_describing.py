from pbtwist.sending.describing import Description
from pbtwist.wire.envelope import Envelope
from testbed.decoder import Decoder
from tests.support import proto
from tests.wire.test_editions import CARDS


def test_a_file_that_is_imported_for_its_options_is_sent_too():
    cards = proto(CARDS)["Cards"](cards=[{"bay": 3, "octets": 5}])
    envelope = Envelope(timestamp=1, type_name=b"Cards", message_data=cards.SerializeToString())
    rows = Decoder().decode(envelope.SerializeToString() + Description.of(cards).field).rows
    assert [row.tags for row in rows if row.values] == [{"Cards.cards.bay"}]
