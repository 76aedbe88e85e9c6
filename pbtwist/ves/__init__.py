"""Builds, sends and decodes VES events.

    with ves.Sender("localhost:6061") as sender:
        sender.send(ves.perf3gpp("gnb-1", {"NRCellCU=1": {"RRC.ConnMean": 12}}))

    for each in ves.measurements(record.value() for record in records):
        print(each.sourceName, each.measType, each.value)

Importing this starts nothing, and loads neither Twisted nor Kafka's client.
"""

from pbtwist.decoding.measurements import Measurement, decode, measurements
from pbtwist.sending.event_sender import EventSender as Sender
from pbtwist.sending.events import event, frame, perf3gpp
from pbtwist.wire.ves import CommonEventHeader, Perf3gppFields, VesEvent

__all__ = [
    "CommonEventHeader",
    "Measurement",
    "Perf3gppFields",
    "Sender",
    "VesEvent",
    "decode",
    "event",
    "frame",
    "measurements",
    "perf3gpp",
]
