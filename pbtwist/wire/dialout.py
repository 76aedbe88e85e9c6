"""The gRPC services that devices dial out to, and the wrappers that their messages come in. Nothing here does I/O.

The wrappers' classes come from `dialout.desc`, which is compiled from protos/ and shipped.
"""

import io
from pathlib import Path
from typing import Any, Literal, NamedTuple

from google.protobuf.message import DecodeError

from pbtwist.wire.framing import KEPT_BYTES, MAX_FRAME, PREFIXES, Fault
from pbtwist.wire.protofiles import load_pool, message_class

_POOL = load_pool([Path(__file__).with_name("dialout.desc")])

CiscoRequest = message_class(_POOL, "pbtwist.dialout.CiscoRequest")
HuaweiRequest = message_class(_POOL, "pbtwist.dialout.HuaweiRequest")

MAX_PACKED = 10_000
"""One of Huawei's requests may hold this many messages. A batch has room for only so many."""

MAX_FAULTS = 100
"""This many faults of one read become rejects of their own. A read could hold 60,000, which would take a second."""

_PACKED_TAG = b"\x0a"  # This starts each entry of TelemetryPacked's only field.


class Unwrapper:
    """It turns the messages of one call into frames. This one is for gNMI, whose messages are frames already."""

    buffered = 0

    def unwrap(self, messages: list[bytes], faults: list[Fault]) -> list[bytes]:
        return messages

    def abandon(self, reason: str, why: str) -> list[Fault]:
        """End the call, and report any frame that was under way."""
        return []


class _VendorUnwrapper(Unwrapper):
    request_type: Any

    def unwrap(self, messages: list[bytes], faults: list[Fault]) -> list[bytes]:
        frames: list[bytes] = []
        for message in messages:
            try:
                request = self.request_type.FromString(message)
            except DecodeError:
                faults.append(Fault("malformed", "a message is not the request of its gRPC service", message))
                continue
            if errors := request.errors[:KEPT_BYTES]:
                text = errors[:500].decode(errors="replace")
                faults.append(Fault("device_error", f"the device reports an error: {text}", errors))
            frames += self.open(request, faults)
        if (more := len(faults) - MAX_FAULTS) > 1:
            first = faults[MAX_FAULTS]
            faults[MAX_FAULTS:] = [first._replace(detail=f"{first.detail}; {more - 1:,} more faults came with it")]
        return frames

    def open(self, request: Any, faults: list[Fault]) -> list[bytes]:
        raise NotImplementedError


class _Cisco(_VendorUnwrapper):
    request_type = CiscoRequest

    def __init__(self) -> None:
        self._chunks = bytearray()
        self._total = self._missing = 0

    def open(self, request: Any, faults: list[Fault]) -> list[bytes]:
        data, total = request.data, max(0, request.total_size)
        if not data:
            return []
        if self._missing and (total != self._total or len(data) > self._missing):
            faults += self.abandon("truncated", "another message began")
        if not self._missing:
            if len(data) >= total:
                return [data]
            self._total = self._missing = total
            if total > MAX_FRAME:
                detail = f"a message of {total:,} bytes, in chunks, is over the limit of {MAX_FRAME:,}"
                faults.append(Fault("oversize", detail, data[:KEPT_BYTES]))
        self._missing -= len(data)
        if total > MAX_FRAME:
            return []
        self._chunks += data
        self.buffered = len(self._chunks)
        return [] if self._missing else [self._take()]

    def abandon(self, reason: str, why: str) -> list[Fault]:
        data = self._take()
        detail = f"{why} after {len(data):,} of the {self._total:,} bytes of a message in chunks"
        return [Fault(reason, detail, data[:KEPT_BYTES])] if data else []

    def _take(self) -> bytes:
        data, self._chunks, self._missing, self.buffered = bytes(self._chunks), bytearray(), 0, 0
        return data


class _Huawei(_VendorUnwrapper):
    request_type = HuaweiRequest

    def open(self, request: Any, faults: list[Fault]) -> list[bytes]:
        payload = request.WhichOneof("payload")
        if payload != "packed_data":
            return [data] if payload and (data := getattr(request, payload)) else []
        return _unpack(request.packed_data, faults)


def _unpack(packed: bytes, faults: list[Fault]) -> list[bytes]:
    """Cut a TelemetryPacked into its messages. Protobuf's parser would take 300 MB for one with millions of them."""
    messages: list[bytes] = []
    stream, varint, end = io.BytesIO(packed), PREFIXES["varint"], 0
    prefixes = varint.each_in(stream)
    while stream.read(1) == _PACKED_TAG and len(messages) < MAX_PACKED:
        if not (prefix := next(prefixes, None)) or not varint.is_whole(prefix):
            break
        end = stream.tell() + (length := varint.length(prefix))
        messages.append(stream.read(length))
    if end == len(packed):
        return messages
    if len(messages) == MAX_PACKED:
        faults.append(Fault("oversize", f"a request packs over {MAX_PACKED:,} messages", packed[:KEPT_BYTES]))
    else:
        faults.append(Fault("malformed", "`packed_data` is not a list of messages; turn packing off", packed))
    return []


class DialoutService(NamedTuple):
    format: str
    unwrapper: type[Unwrapper] = Unwrapper
    answers: Literal["nothing", "each message", "the end"] = "nothing"  # An answer is an empty message.


CISCO_PATH = "/mdt_dialout.gRPCMdtDialout/MdtDialout"
HUAWEI_PATH = "/huawei_dialout.gRPCDataservice/dataPublish"
NOKIA_PATH = "/Nokia.SROS.DialoutTelemetry/Publish"
ARISTA_PATH = "/gnmireverse.gNMIReverse/Publish"
JUNOS_PATH = "/Subscriber/DialOutSubscriber"

SERVICES = {
    CISCO_PATH: DialoutService("cisco", _Cisco),
    HUAWEI_PATH: DialoutService("huawei", _Huawei),
    NOKIA_PATH: DialoutService("gnmi", answers="each message"),
    ARISTA_PATH: DialoutService("gnmi", answers="the end"),
    JUNOS_PATH: DialoutService("gnmi"),
}
