"""The names of the headers on the records that pbtwist publishes. docs/kafka.md says what each holds."""

ID = "pbtwist-id"
SENDER = "pbtwist-sender"
ARRIVED = "pbtwist-arrived"
FORMAT = "pbtwist-format"
METADATA = "pbtwist-metadata"
SCHEMA = "pbtwist-schema"

UUID_DIGITS = [place for place in range(36) if place not in (8, 13, 18, 23)]
"""An id is the text of a UUID, which has hexadecimal digits at these places, and dashes between them."""
