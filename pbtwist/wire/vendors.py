"""Provides the classes of Cisco's, Huawei's and gNMI's messages, and says what a source records beside a gNMI message.

The classes come from `vendors.desc`, which is compiled from protos/ and shipped, so importing this runs no protoc.
"""

from pathlib import Path

import msgspec

from pbtwist.wire.protofiles import load_pool, message_class

POOL = load_pool([Path(__file__).with_name("vendors.desc")])

CiscoTelemetry = message_class(POOL, "pbtwist.cisco.Telemetry")
HuaweiTelemetry = message_class(POOL, "pbtwist.huawei.Telemetry")
SubscribeRequest = message_class(POOL, "pbtwist.gnmi.SubscribeRequest")
SubscribeResponse = message_class(POOL, "pbtwist.gnmi.SubscribeResponse")
JunosHeader = message_class(POOL, "pbtwist.gnmi.JunosHeader")


class GnmiStream(msgspec.Struct, frozen=True, omit_defaults=True):
    """What is known about the stream that a SubscribeResponse came on. It is the frame's metadata in the journal."""

    target: str = ""  # It is the name by which the device was dialled, or which it gave when it dialled out.
    on_change: bool = False  # The subscription asked for changes only.

    def to_metadata(self) -> bytes:
        return msgspec.json.encode(self)

    @classmethod
    def from_metadata(cls, metadata: bytes) -> "GnmiStream":
        return msgspec.json.decode(metadata, type=cls) if metadata else cls()
