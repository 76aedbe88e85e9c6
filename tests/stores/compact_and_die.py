"""Compact the embedded store in a folder, and die at the numbered one of the steps that touch its disk."""

import os
import sys
import time
from pathlib import Path

from pbtwist.series.upkeep import Upkeep
from pbtwist.series.views import SeriesStore
from testbed.stores import make_store

STEPS = {"sync", "rename", "unlink", "commit", "finish"}
folder, steps_left = Path(sys.argv[1]), int(sys.argv[2])


def count(frame, event, function):
    global steps_left
    name = function.__name__ if event == "c_call" else frame.f_code.co_name if event == "call" else ""
    if name in STEPS and (steps_left := steps_left - 1) == 0:
        os._exit(9)


store = make_store(None, data_dir=folder)
upkeep = Upkeep(SeriesStore(store), folder / "compaction", time.time)
(table,) = store.tables()
sys.setprofile(count)
outstanding = upkeep.outstanding(table.name)
while upkeep.step(table.name, lambda: None, outstanding) is not None:
    pass
os._exit(0)
