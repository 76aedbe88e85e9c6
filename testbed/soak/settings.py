"""The settings that the run changes while messages wait in the journal."""

import json
import random
from dataclasses import dataclass, replace
from typing import Any, Self

from testbed.soak.streams import BARE, CLOCKS, DOMAIN, VES

_CHOICES: dict[str, tuple[Any, ...]] = {
    "undescribed": (False, True),
    "strict_bare": (False, True),
    "keys": ((), ("value",), ("value", "parts.place")),
    "clock": CLOCKS,
    "event_type": VES.types,
    "max_size": ("10GB", "8MB", "2MB"),
    "drain": (0.02, 0.05, 0.2),
}


@dataclass(frozen=True)
class Settings:
    """One version of the config file. The first refuses all that any version refuses, so that rejects build up."""

    bare_port: int
    ves_port: int
    topic: str | None
    undescribed: bool = False  # whether `schemas` has the type of the envelopes that never carry a schema
    bare_listener: bool = True  # without the listener, `schemas` also lacks the type of its backlog
    strict_bare: bool = True
    keys: tuple[str, ...] = ()
    clock: tuple[str, str] = CLOCKS[0]
    event_type: str = "StrictEvent"
    max_size: str = "10GB"
    drain: float = 0.05

    def changed(self, dice: random.Random, restart: bool) -> Self:
        """Most settings get another value. Only a restart can open or close the bare listener."""
        changes = {
            name: dice.choice([choice for choice in choices if choice != getattr(self, name)])
            for name, choices in _CHOICES.items()
            if dice.random() < 0.85
        }
        if restart:
            changes["bare_listener"] = not self.bare_listener or dice.random() < 0.85
        return replace(self, **changes)

    def lenient(self) -> Self:
        """These settings have every schema, and refuse only the messages that are malformed."""
        return replace(self, undescribed=True, bare_listener=True, strict_bare=False, event_type="Event")

    def toml(self) -> str:
        schemas = ["events.proto"]
        if self.undescribed:
            schemas.append("undescribed.proto")
        if self.bare_listener:
            schemas.append("strict_bare.proto" if self.strict_bare else "bare.proto")
        lines = [
            f"schemas = {json.dumps(schemas)}",
            f'journal = {{ max_size = "{self.max_size}", drain = "{self.drain}s" }}',
            *(f"types.{name}.keys = {json.dumps(self.keys)}" for name in ("Numbered", "Event", *BARE.types)),
            f'types.Bare.time = "{self.clock[0]}"',
            f'types.Bare.time_unit = "{self.clock[1]}"',
            f"ves.port = {self.ves_port}",
            "ves.default_routes = false",
            f'ves.domains.{DOMAIN}.type = "{self.event_type}"',
        ]
        if self.topic:
            lines.append(f'ves.domains.{DOMAIN}.topic = "{self.topic}"')
        if self.bare_listener:
            lines.append(f'listen = [{{ tcp = {self.bare_port}, type = "Bare" }}]')
        return "\n".join(lines)
