"""The run's message types.

All have the same fields under the same numbers, so any of them can read any message without an error. Only the
table, and the name of field 4, show afterwards which schema was used.
"""

from pathlib import Path
from typing import NamedTuple

_TYPE = """
message {name} {{
  optional string host = 1;
  optional fixed32 stream = 2;
  optional fixed32 number = 3;
  optional uint64 {value} = 4;
  optional uint64 began = 5;
  optional uint64 ended = 6;
  {rule} bool complete = 7;
  repeated Part parts = 8;
  optional bytes filler = 9;
  message Part {{
    optional fixed32 stream = 1;
    optional fixed32 number = 2;
    optional uint32 place = 3;
  }}
}}
"""


class MessageType(NamedTuple):
    name: str
    value: str = "value"  # the name of field 4
    strict: bool = False  # whether the field `complete` is required


FILES = {
    # These four travel in envelopes.
    "numbered.proto": [MessageType("Numbered")],
    "neighbour.proto": [MessageType("Stats", "errors")],
    "late.proto": [MessageType("Stats", "requests")],
    "large.proto": [MessageType("Large"), *(MessageType(f"Padding{number}") for number in range(10))],
    # These come into `schemas` and go out again.
    "undescribed.proto": [MessageType("Undescribed"), MessageType("Stats", "drops")],
    "bare.proto": [MessageType("Bare")],
    "strict_bare.proto": [MessageType("Bare", strict=True)],
    # This one is always in `schemas`.
    "events.proto": [MessageType("Event"), MessageType("RenamedEvent"), MessageType("StrictEvent", strict=True)],
}


def write_schemas(folder: Path) -> None:
    for file, types in FILES.items():
        texts = [
            _TYPE.format(name=name, value=value, rule="required" if strict else "optional")
            for name, value, strict in types
        ]
        (folder / file).write_text('syntax = "proto2";\n' + "".join(texts))
