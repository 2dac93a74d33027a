"""Rank 1 goes wrong in the way that the argument names."""

import ctypes
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np

import hpcdl


def go_wrong(how):
    if how == "raises":
        int("no number")
    elif how == "segfaults":
        ctypes.string_at(0)
    elif how == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    elif how == "stopped":
        os.kill(os.getpid(), signal.SIGSTOP)
    elif how == "slow":
        while "has waited" not in Path("job.log").read_text():
            time.sleep(0.1)


how = sys.argv[1]
hpcdl.init()
hpcdl.barrier()
if hpcdl.rank() == 1:
    go_wrong(how)
if how != "skips" or hpcdl.rank() != 1:
    hpcdl.allreduce(np.ones(4), name="loss")
hpcdl.allgather(np.ones(4), name="metrics")
if how == "endless":
    Path("started").touch()
    time.sleep(600)
