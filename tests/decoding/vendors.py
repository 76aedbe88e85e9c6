"""What the tests of the vendors' dialects share."""

from pbtwist.core.roles import is_marker, roles_in


def tables(result):
    """Each table's rows. A column goes by its name within the table, or else by the last two words of its name."""
    found = {}
    for part in result.parts:
        names = {column: _short(column.name, part.table.path) for column in part.columns if "." in column.name}
        for cells in zip(*(part.columns[column].to_pylist() for column in names), strict=True):
            row = {name: value for name, value in zip(names.values(), cells, strict=True) if value is not None}
            found.setdefault(part.table.stat_attr, []).append(row)
    return found


def roles(result, table):
    """The roles of the columns in the first rows of a table, as letters."""
    part = next(part for part in result.parts if part.table.stat_attr == table)
    (marker,) = filter(is_marker, part.columns)
    return {
        _short(name, part.table.path): role.value for role, name in roles_in(marker, [c.name for c in part.columns])
    }


def _short(name, path):
    return name.removeprefix(f"{path}.") if name.startswith(f"{path}.") else ".".join(name.split(".")[-2:])
