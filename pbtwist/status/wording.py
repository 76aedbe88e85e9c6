"""What each kind of loss is called, and what an operator can do about it. Text in backquotes is code."""

from typing import NamedTuple

from pbtwist.core.text import counted
from pbtwist.runtime.losses import Loss, LossKind


class _Words(NamedTuple):
    noun: str  # The loss counts these.
    sentence: str
    label: str  # `pbtwist top` lists it under this, and its reason.
    advice: str = ""


_KINDS = {
    LossKind.REJECTED: _Words("message", "{count} rejected as {reason}", "rejected"),
    LossKind.EVICTED: _Words(
        "reject",
        "{count} deleted to make room for newer ones",
        "rejects evicted",
        "They can no longer be retried. Mend the cause of the sender's rejects, so that no more are lost.",
    ),
    LossKind.DROPPED: _Words("datagram", "{count} dropped as {reason}", "UDP dropped"),
    LossKind.KERNEL: _Words(
        "datagram",
        "{count} dropped by the kernel on port {reason}",
        "dropped by the kernel, port",
        "They came faster than they were read, and the kernel doesn't say whose they were. Raise `receive_buffer` and "
        "the sysctl `net.core.rmem_max`, or send over TCP.",
    ),
    LossKind.REFUSED: _Words("connection", "{count} refused as {reason}", "connections refused"),
    LossKind.GAP: _Words(
        "message",
        "{count} missing between sequence numbers",
        "missing from sequences",
        "They were sent, and never taken in. Unless this collector has dropped datagrams, they were lost on the way: "
        "look for congestion, a policer, or datagrams that are larger than the path allows.",
    ),
    LossKind.UNKNOWN_FIELDS: _Words(
        "sample",
        "unknown fields in {reason}",
        "samples with unknown fields in",
        "These fields are not stored, and the rest of each message is. Add the sender's newer .proto files to "
        "`schemas`, and reload. Many at once suggest that the listener has the wrong `type`.",
    ),
    LossKind.EXPIRED: _Words(
        "record",
        "{count} of {reason} deleted by Kafka, unread",
        "deleted by Kafka, unread, from",
        "Give the topic a longer retention, or the group more consumers.",
    ),
    LossKind.SKIPPED: _Words(
        "break",
        "{count} in the reading of {reason}",
        "breaks in the reading of",
        "An unknown number of records may be lost. Send them again, if their source still has them.",
    ),
}

_NOT_ALLOWED = "If the sender should be heard, add its address to the listener's `allow`, and reload."
_CUT = "The frame never became whole. Check that the sender's framing is the listener's, and check the network."
_SPLIT = "The message is past a fixed limit. Have the sender make smaller messages, or shorter names."
_BUDGET = "If the detail names a sender's budget, retry once that is renewed. Otherwise have it send fewer names."
_FAULT = "Unless the detail names a limit of your Cassandra, this is a fault in pbtwist: report it with the dump."

_REASONS = {
    LossKind.REJECTED: {
        "unknown_type": "No schema has the type. Add it to `schemas`, reload, and retry; `pbtwist check` names files "
        "that are left out. A message with a `schema_id` is retried by itself when its sender next sends the schema.",
        "malformed": "The bytes are not what the listener expects. Check the port, and its `type`, `format` and "
        "`framing`.",
        "wrong_encoding": "The device sends JSON. Set its encoding as the detail says.",
        "missing_required": "A `required` field is unset. Have the sender set it, or correct the schema and retry.",
        "bad_schema": "The schema is damaged, or lacks an import. Have the sender put every file in `proto_files`.",
        "truncated": _CUT,
        "stalled": _CUT,
        "oversize": "The frame is too large, or its length was misread. Check that the sender's framing is the "
        "listener's, or have it send smaller messages.",
        "device_error": "The device sent an error in place of data. See its own log.",
        "too_deep": _SPLIT,
        "too_large": _SPLIT,
        "too_many_rows": _SPLIT,
        "name_too_long": _SPLIT,
        "too_many_tables": _BUDGET,
        "too_many_columns": _BUDGET,
        "too_many_schemas": "The sender's schemas change too often. Retry in ten minutes.",
        "crash": "This is a fault in pbtwist: report it with the dump.",
        "store": _FAULT,
        "backlog": "The store was away, and its share of the journal was full. Retry once it is back.",
        "kafka": "Kafka did not take the record. Mend the topic, its permissions or its size limit, and retry.",
        "damaged": "A batch of the journal failed its checksum, and is kept in the data folder. Check the disk.",
        "discarded": "An operator deleted them with `pbtwist discard`.",
        "invalid": "The VES frame or its header is not valid. Correct the sender as the detail says.",
        "invalid_marker": "The stream is not VES's Wire Transfer Protocol. Check the port, and whether TLS is on.",
        "too_big_payload": "Raise `max_payload` in [ves], or have the sender make smaller events.",
        "routing": "The event's domain has no route. Add one in [ves.domains], reload, and retry.",
    },
    LossKind.DROPPED: {
        "not_allowed": _NOT_ALLOWED,
        "journal_full": "The journal had no room, and UDP can't be paused. Bring back the store or broker that is "
        "behind, free some disk, or raise `max_size` in [journal].",
    },
    LossKind.REFUSED: {
        "not_allowed": _NOT_ALLOWED,
        "too_many": "The listener has all the connections that it can take. Add a listener, or another collector.",
        "tls": "Check that the sender uses TLS on this port, and that each side trusts the other's certificate.",
        "bad_request": "The sender asked for acknowledgements, and did not follow the exchange. Correct its code.",
        "protocol": "This port takes gRPC. Check the sender's port and protocol, and that both sides agree on TLS.",
        "unknown_call": "The device called a gRPC service that pbtwist doesn't have. Choose another on the device.",
    },
}


def sentence(loss: Loss) -> str:
    words = _KINDS[loss.kind]
    return words.sentence.format(count=counted(loss.count, words.noun), reason=loss.reason)


def label(loss: Loss) -> str:
    return f"{_KINDS[loss.kind].label} {loss.reason}".strip()


def advice(kind: LossKind, reason: str) -> str:
    """A dialect that is added may have reasons of its own, and then its detail must say what to do."""
    return _REASONS.get(kind, {}).get(reason, _KINDS[kind].advice)
