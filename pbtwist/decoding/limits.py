"""Sets the limits on what a message may become. docs/guarantees.md lists them for users."""

MAX_DEPTH = 64
MAX_NAME = 2048
"""A column's name may have this many characters. It is repeated in every table below it."""

MAX_ROWS = 1_000_000
"""One message may make this many rows, as a row's place in its message has 20 bits of the UUID."""

MAX_LEVELS = 500
"""One message may touch this many tables. Each costs a fraction of a millisecond, however few its rows."""

MAX_EXPANSION = 128_000_000
"""One message's rows may fill this many bytes, counting inherited tags and 8 for each field, set or not."""

MAX_ROUND_EXPANSION = 256_000_000
"""All the messages of one write to the store may fill this many bytes. More is written in several parts."""

JSON_EXPANSION = 64
"""A byte of a Struct counts as this many, since it passes through Python objects."""

FREE_JSON_COLUMNS, JSON_DEPTH_EXPANSION = 32, 32_000
"""Past this many columns of Structs in a message, each depth of a column's nesting counts as this many bytes.

A depth takes most of a millisecond, however little is in it.
"""

MAX_COLUMNS = 2000
"""A table may have this many columns, and a type this many fields. It may have as many markers besides."""

MAX_TABLES = 20_000
SENDER_TABLES = 2000
SENDER_COLUMNS = 40_000
"""One sender may add this many tables and columns in a day, and as many markers as columns besides."""

MAX_SCHEMA = 4 << 20
SENDER_SCHEMAS = 1000
"""This many descriptor sets are compiled for one sender in ten minutes. Each 64 KB counts as one more."""

MAX_NODES = 2_000_000
"""A vendor's message may have this many nodes, counting each inherited tag, and four bytes of JSON, as one more."""

MAX_NAMES = 20_000
"""A vendor's message may have this many different paths, not counting their keys."""
