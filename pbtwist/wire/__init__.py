"""Describes what senders put on the wire: framings, envelopes and .proto files. Nothing here knows of Twisted."""
