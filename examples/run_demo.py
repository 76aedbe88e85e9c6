"""`make run`: a collector on loopback, with made-up routers sending to it. Arguments go to `twistd pbcollector`."""

import os
import signal
import subprocess
import sys
from pathlib import Path

from pbtwist.options import Options
from pbtwist.runtime.datadir import DEFAULT_DATA_DIR

BIN = os.path.relpath(Path(sys.executable).parent)
ADVICE = """
  Charts:   {api}/
  Queries:  {bin}/pbtwist tables{flag}
            {bin}/pbtwist query demo.Router.ports --select name port 'RATE(out_octets)' --last 5m{flag}
  Ctrl-C stops it.
"""


def main(flags):
    options = Options()
    options.parseOptions(flags)
    api = f"http://127.0.0.1:{options['api'] or 8081}"
    # A second past, laid over the first run's, would make nonsense of the rates.
    history = ["--history=0"] if Path(options["data-dir"] or DEFAULT_DATA_DIR).exists() else []
    children = []

    def start(program, *arguments, **streams):
        children.append(subprocess.Popen([f"{BIN}/{program}", *arguments], start_new_session=True, **streams))
        return children[-1]

    def stop(*_):
        for child in reversed(children):
            child.terminate()

    for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(each, stop)
    twistd = ("twistd", "--nodaemon", "--pidfile=", "pbcollector", "--interface", "127.0.0.1")
    collector = start(*twistd, *flags, stdout=subprocess.PIPE, text=True)
    try:
        for line in collector.stdout:
            print(line, end="", flush=True)
            if "Taking self-describing messages" in line and len(children) == 1:
                start(
                    "pbtwist",
                    "demo",
                    *history,
                    "--to",
                    f"127.0.0.1:{options['port'] or 3333}",
                    stderr=subprocess.DEVNULL,
                )
                print(ADVICE.format(api=api, bin=BIN, flag=f" --api {api}" if options["api"] else ""), flush=True)
        return max(0, collector.wait())  # twistd ends by the signal that stopped it
    finally:
        stop()


sys.exit(main(sys.argv[1:]))
