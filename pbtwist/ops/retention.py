"""Says in words how long rows are kept, so that a slip in the settings shows before rows are gone."""

import math
from functools import partial

from pbtwist.config.settings import Config
from pbtwist.core.durations import in_words
from pbtwist.runtime.component import Apply, Component


class RetentionNotice(Component):
    """It logs at the start, and after a reload that changes any retention."""

    title = "retention"
    _logged = ""

    def prepare(self, config: Config) -> Apply | None:
        return partial(self._log, config) if self.running else None

    def check(self) -> str:
        return f"rows are kept {_kept(self.context.config)}"

    def start(self) -> None:
        self._log(self.context.config)

    def _log(self, config: Config) -> None:
        if (kept := _kept(config)) != self._logged:
            self.log.info("Rows are kept {kept}", kept=kept)
        self._logged = kept


def _kept(config: Config) -> str:
    own = [f"those of {name} {_length(each.retention)}" for name, each in config.types.items() if each.retention]
    return "; ".join([_length(config.retention or math.inf), *own])


def _length(seconds: float) -> str:
    return "for ever" if seconds == math.inf else f"for {in_words(seconds)}"
