"""A script for test_sweeps.py. Two tasks each write their GPU to the given folder, and wait for the other's file."""

import os
import sys
import time
from functools import partial
from pathlib import Path

from cbm_core.events import ignore_event
from cbm_distributed.launch.launcher import run_tasks
from cbm_distributed.launch.resources import Resources, Slots
from cbm_distributed.launch.tasks import Task, Watcher


class SilentWatcher(Watcher):
    """The protocol's methods do nothing."""


def meet_the_other_task(folder, launch, emit):
    (folder / str(os.getpid())).write_text(os.environ["CUDA_VISIBLE_DEVICES"])
    while len(list(folder.iterdir())) < 2:
        time.sleep(0.1)


if __name__ == "__main__":
    work = partial(meet_the_other_task, Path(sys.argv[1]))
    run_tasks([Task("a", work), Task("b", work)], Slots(Resources(1, 1, 0.5), 2), SilentWatcher(), ignore_event)
