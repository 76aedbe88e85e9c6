"""SQLite 3.34, which is that of RHEL 9, from conda-forge."""

import os
import shutil
import sqlite3
import subprocess
from pathlib import Path

import psutil


def available() -> bool:
    return shutil.which("micromamba") is not None


def preload() -> str:
    """Return a value for LD_PRELOAD. The first call fetches the library.

    The system's own comes second, for the newer functions that Python links to and pbtwist never calls.
    """
    prefix = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pbtwist" / "sqlite-3.34"
    if not (found := prefix / "lib" / "libsqlite3.so.0").exists():
        command = ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", "--no-deps", "sqlite=3.34"]
        subprocess.run(command, check=True)
    sqlite3.connect(":memory:").close()
    system = next(each.path for each in psutil.Process().memory_maps() if "libsqlite3" in each.path)
    return f"{found} {system}"
