import subprocess
import sys

IMPORT_EVERYTHING = """
import importlib, pkgutil, sys, threading

def refuse(event, arguments):
    if event in ("subprocess.Popen", "os.fork", "os.posix_spawn", "os.system", "socket.connect", "socket.bind"):
        raise SystemExit(f"an import caused {event}{arguments}")

sys.addaudithook(refuse)
import pbtwist
for module in pkgutil.walk_packages(pbtwist.__path__, "pbtwist."):
    importlib.import_module(module.name)
    assert threading.active_count() == 1, f"importing {module.name} started {threading.enumerate()}"
"""


def test_importing_starts_no_process_or_thread_and_opens_no_port():
    result = subprocess.run([sys.executable, "-c", IMPORT_EVERYTHING], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
