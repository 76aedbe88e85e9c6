"""Classes for the messages in protos/, in a pool of their own, so that they clash with no generated code."""

from pbtwist.wire.protofiles import OWN_PROTOS, load_pool, message_class

_POOL = load_pool([OWN_PROTOS / "VesEvent.proto", OWN_PROTOS / "Perf3gppFields.proto"])

VesEvent = message_class(_POOL, "org.onap.ves.VesEvent")
CommonEventHeader = message_class(_POOL, "org.onap.ves.CommonEventHeader")
Perf3gppFields = message_class(_POOL, "org.onap.ves.Perf3gppFields")

REQUIRED = (
    *("version", "domain", "priority", "eventId", "eventName", "lastEpochMicrosec", "startEpochMicrosec"),
    *("reportingEntityName", "sourceName", "vesEventListenerVersion"),
)
"""Fields of the header that must not be empty or 0."""

LISTENER_VERSION = r"7\.[0-9].*"
PERF3GPP = "perf3gpp"
