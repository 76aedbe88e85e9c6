"""Run twistd, and SIGKILL it during the first transaction that changes an SQLite database.

In a folder of an older format, that transaction is the migration. Statements are counted from the first that changes
a schema or data. The process dies just before the one that `KILL_AT` numbers, or before the COMMIT if that comes
sooner. With `KILL_AT=after` it dies before the statement that follows the COMMIT. The file `statements` gets the
first words of each counted statement, so its last line is the one that never ran.
"""

import os
import re
import signal
import sqlite3
from pathlib import Path

from twisted.scripts.twistd import run

CHANGE = re.compile(r"(CREATE|ALTER|DROP|INSERT|REPLACE|UPDATE|DELETE)\b|PRAGMA USER_VERSION ?[=(]")
KILL_AT = os.environ["KILL_AT"]
connect = sqlite3.connect
counted = []


def trace(sql):
    statement = " ".join(re.sub(r"--.*", "", sql[:2000]).upper().split())[:80]
    if not counted and not CHANGE.match(statement):
        return
    counted.append("COMMIT" if statement.startswith(("COMMIT", "END")) else statement)
    if "COMMIT" in counted[:-1] or (KILL_AT != "after" and (counted[-1] == "COMMIT" or len(counted) == int(KILL_AT))):
        Path("statements").write_text("\n".join(counted))
        os.kill(os.getpid(), signal.SIGKILL)


def traced_connect(*arguments, **options):
    connection = connect(*arguments, **options)
    connection.set_trace_callback(trace)
    return connection


sqlite3.connect = traced_connect
run()
