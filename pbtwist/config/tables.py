"""Turns what TOML or a flag gives into Sections, by their types alone. So every setting forgives the same slips.

A name may be in any case, and have `-` for `_`. One value stands for a list of one, "a, b" for a list of two, and
`[listen]` for `[[listen]]`. Each single value is read by its form. Whatever is still wrong raises a ValueError that
says where it is, and what to write.
"""

import os
from collections.abc import Iterator
from difflib import get_close_matches
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from msgspec.structs import fields

from pbtwist.config.forms import PATH, SWITCH, TEXT, Form, any_of, listed, loosely, one_of, shown
from pbtwist.config.sections import ClientTls, Section, ServerTls

_FORMS = {bool: SWITCH, str: TEXT, Path: PATH}


class Where(NamedTuple):
    """This is a place in the settings, as an error names it."""

    keys: tuple[str, ...] = ()
    within: str = ""  # The keys start from this table of a list, such as "[[listen]] number 2".
    flag: str = ""  # If a flag gave the value, errors name that.

    def __truediv__(self, key: str) -> "Where":
        return self._replace(keys=(*self.keys, key))

    def __str__(self) -> str:
        dotted = ".".join(f'"{key}"' if "." in key else key for key in self.keys)
        return self.flag or " in ".join(filter(None, [dotted and f"`{dotted}`", self.within]))


@cache
def settings_of(section: type[Section]) -> dict[str, Any]:
    """Return the type of each of a table's settings."""
    hints = get_type_hints(section, include_extras=True)
    return {name: hints[name] for name in section.__struct_fields__}


def alternatives(kind: Any) -> list[Any]:
    """Split a union. TOML can't spell None, so that is left out."""
    is_union = get_origin(kind) in (Union, UnionType)
    return [each for each in get_args(kind) if each is not NoneType] if is_union else [kind]


def is_section(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, Section)


def form_of(kind: Any) -> Form | None:
    """Lists and tables have none."""
    if get_origin(kind) is Annotated:
        return get_args(kind)[1]
    return one_of(*get_args(kind)) if get_origin(kind) is Literal else _FORMS.get(kind)


def table_names(section: type[Section], header: str = "") -> Iterator[tuple[str, type[Section]]]:
    """Give a Section and every one below it, each with its dotted name."""
    yield header, section
    for name, kind in settings_of(section).items():
        for each in alternatives(kind):
            inner, suffix = (get_args(each)[1], ".NAME") if get_origin(each) is dict else (each, "")
            inner = get_args(each)[0] if get_origin(each) is tuple else inner
            if is_section(inner):
                yield from table_names(inner, f"{header}.{name}{suffix}".lstrip("."))


class TableReader(NamedTuple):
    top: type[Section]  # A setting that is in the wrong table is looked for in all that are below this.
    folder: Path  # Relative paths start here.

    def read(self, value: object, kind: Any, where: Where) -> Any:
        kinds = alternatives(kind)
        forms = list(filter(None, map(form_of, kinds)))
        compound: Any = next((each for each in kinds if not form_of(each)), None)
        if get_origin(compound) is tuple:
            return self._list(value, get_args(compound)[0], where)
        if compound and isinstance(value, dict):
            if is_section(compound):
                return self._section(value, compound, where)
            return self._by_name(value, get_args(compound)[1], where)
        if compound in (ClientTls, ServerTls) and isinstance(value, bool):
            return self._section({}, compound, where) if value else None  # As in `tls = true`.
        table = (
            ["a table" + (f" of {listed(settings_of(compound))}" if is_section(compound) else "")] if compound else []
        )
        if not forms:
            raise ValueError(f"{where} is {shown(value)}, and should be {table[0]}")
        form = any_of(*forms)
        result = form._replace(wanted=", or ".join([form.wanted, *table])).read(value, str(where))
        return self.folder / os.path.expanduser(result) if isinstance(result, Path) else result  # noqa: PTH111

    def homes_of(self, name: str) -> str:
        """Say where the settings of this name go, if there are any."""
        homes = [
            f"in [{header}]" if header else "at the top of the file (before any [table])"
            for header, section in table_names(self.top)
            if loosely(name) in map(loosely, settings_of(section))
        ]
        return listed(homes[:5]) if homes else ""

    def _list(self, value: object, kind: Any, where: Where) -> tuple[Any, ...]:
        items = value if isinstance(value, list) else [value]
        if is_section(kind):
            return tuple(
                self.read(item, kind, where._replace(keys=(), within=f"[[{where.keys[-1]}]] number {place}"))
                for place, item in enumerate(items, 1)
            )
        if get_origin(kind) is Annotated:  # Paths, of files and of gNMI, are the only items that can hold a comma.
            items = [part for item in items for part in (_parts(item) if isinstance(item, str) else [item])]
        return tuple(self.read(item, kind, where) for item in items)

    def _by_name(self, table: dict[str, object], kind: Any, where: Where) -> dict[str, Any]:
        """The user chose these names. TOML splits `[types.acme.Stats]` at each dot, so the parts are joined again."""
        found: dict[str, Any] = {}
        named = list(table.items())
        for name, value in named:
            if is_section(kind) and isinstance(value, dict):
                own = {key for key, item in value.items() if not isinstance(item, dict) or _takes_table(kind, key)}
                named += [(f"{name}.{key}", item) for key, item in value.items() if key not in own]
                if value and not own:
                    continue
                value = {key: item for key, item in value.items() if key in own}
            if name in found:
                raise ValueError(f"{where / name} is given twice")
            found[name] = self.read(value, kind, where / name)
        return found

    def _section(self, table: dict[str, object], section: type[Section], where: Where) -> Section:
        kinds, values = settings_of(section), {}
        names = {loosely(name): name for name in kinds}
        for key, value in table.items():
            if not (name := names.get(loosely(key))):
                raise ValueError(f"unknown setting {where / key}; {self._hint(key, list(kinds))}")
            if name in values:
                raise ValueError(f"{where / name} is given twice")
            values[name] = self.read(value, kinds[name], where / name)
        if missing := [each.name for each in fields(section) if each.required and each.name not in values]:
            raise ValueError(f"{where} needs `{'` and `'.join(missing)}`")
        try:
            return section(**values)
        except ValueError as error:
            raise ValueError(f"{where}: {error}" if str(where) else error) from None

    def _hint(self, key: str, known: list[str]) -> str:
        longer = [name for name in known if name.startswith(f"{key.lower()}_")]
        if close := get_close_matches(key.lower(), known, 1, cutoff=0.75) or longer:
            return f"is `{close[0]}` meant?"
        homes = self.homes_of(key)
        return f"here there are {', '.join(known)}" + f". A setting of that name goes {homes}" * bool(homes)


def _parts(text: str) -> list[str]:
    """Spaces part nothing, or "10.0.0.0 255.0.0.0" would be taken for two addresses."""
    return [part for part in text.split(",") if part.strip()] or [text]


def _takes_table(section: type[Section], key: str) -> bool:
    kinds = [kind for name, kind in settings_of(section).items() if loosely(name) == loosely(key)]
    return any(is_section(each) for kind in kinds for each in alternatives(kind))
