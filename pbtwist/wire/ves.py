"""Provides the classes of VES's messages, and the rules for a valid header.

The classes are in a descriptor pool of their own, so they clash with no generated code that a program also imports.
They come from `ves.desc`, which is compiled from protos/ and shipped, so that importing this module runs no protoc.
"""

from pathlib import Path

from pbtwist.wire.protofiles import load_pool, message_class

_POOL = load_pool([Path(__file__).with_name("ves.desc")])

VesEvent = message_class(_POOL, "org.onap.ves.VesEvent")
CommonEventHeader = message_class(_POOL, "org.onap.ves.CommonEventHeader")
Perf3gppFields = message_class(_POOL, "org.onap.ves.Perf3gppFields")

REQUIRED = (
    *("version", "domain", "priority", "eventId", "eventName", "lastEpochMicrosec", "startEpochMicrosec"),
    *("reportingEntityName", "sourceName", "vesEventListenerVersion"),
)
"""These fields of the header must not be empty or 0."""

LISTENER_VERSION = r"7\.[0-9].*"
WRONG_LISTENER_VERSION = 'vesEventListenerVersion should be "7." and a digit, as in "7.2"'
PERF3GPP = "perf3gpp"
