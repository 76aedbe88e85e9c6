"""Logs as JSON."""

import json
import sys

from twisted.logger import FileLogObserver, LogEvent, eventAsText


def json_lines() -> FileLogObserver:
    """With `twistd --logger pbtwist.logs.json_lines`, each event is an object on a line of standard output."""

    def line(event: LogEvent) -> str:
        fields = {k: v for k, v in event.items() if isinstance(v, str | int | float) and not k.startswith("log_")}
        head = {"time": event["log_time"], "level": event["log_level"].name, "namespace": event["log_namespace"]}
        text = eventAsText(event, includeTimestamp=False, includeSystem=False)
        return json.dumps(fields | head | {"message": text}) + "\n"

    return FileLogObserver(sys.stdout, line)
