"""A Cassandra keyspace of format 1 as plain data: its DDL, and each row with its write time."""

import re
import uuid

from testbed.cassandra import new_keyspace


def dump_rows(session, keyspace):
    """Return each table's rows. A statement of c62dc7a sets all of a row's cells, so a row has one write time."""
    columns = "SELECT table_name, column_name, kind, type FROM system_schema.columns WHERE keyspace_name = %s"
    tables = {}
    for table, name, kind, type in session.execute(columns, [keyspace]):
        role = "keys" if kind != "regular" else "sets" if type.startswith("set<") else "cells"
        tables.setdefault(table, {"keys": [], "cells": [], "sets": []})[role].append(name)
    for name, table in tables.items():
        cells, sets = table["cells"], table["sets"]
        selected = [*(f"MAXWRITETIME({each})" for each in cells + sets), *cells, *sets, *table["keys"]]
        table["rows"] = []
        for row in session.execute(f"SELECT {', '.join(selected)} FROM {keyspace}.{name}"):
            count = len(cells + sets)
            (written,) = set(row[:count]) - {None}
            values = list(row[count:])
            values[len(cells) : count] = [sorted(each or ()) for each in values[len(cells) : count]]
            table["rows"].append([written, *values])
    return tables


def load(cassandra, dump):
    """Make a copy under a new name, and return that name."""
    keyspace = new_keyspace()
    with cassandra.session(schema_metadata_enabled=False) as session:
        for statement in dump["ddl"]:
            session.execute(_renamed(statement, dump["keyspace"], keyspace))
        for name, table in dump["tables"].items():
            changes = [f"{each} = ?" for each in table["cells"]] + [f"{each} = {each} + ?" for each in table["sets"]]
            keys = " AND ".join(f"{each} = ?" for each in table["keys"])
            put = session.prepare(f"UPDATE {keyspace}.{name} USING TIMESTAMP ? SET {', '.join(changes)} WHERE {keys}")
            for future in [session.execute_async(put, row) for row in table["rows"]]:
                future.result()
    return keyspace


def _renamed(statement, old, new):
    """A table's id must be unique in the cluster, so it is derived from the new name in the way that c62dc7a does."""
    if table := re.match(rf'CREATE TABLE IF NOT EXISTS "{old}"\.(\w+)', statement):
        ids = (str(uuid.uuid5(uuid.NAMESPACE_OID, f"pbtwist 1 {keyspace}.{table[1]}")) for keyspace in (old, new))
        statement = statement.replace(*ids)
    return statement.replace(f'"{old}"', f'"{new}"')
