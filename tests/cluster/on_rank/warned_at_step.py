"""Runs the script in its arguments. The job's first run is warned at its 11th optimizer step."""

import itertools
import os
import runpy
import subprocess
import sys
import time
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_post_hook

steps = itertools.count(1)


def warn(*_):
    if next(steps) == 11:
        subprocess.run(["scancel", "--batch", "--signal=USR1", os.environ["SLURM_JOB_ID"]])
        while not Path(os.environ["HPCDL_WARNING_FILE"]).read_text():
            time.sleep(0.1)
        time.sleep(0.3)  # it is read four times a second


if os.environ["RANK"] == "0" and "SLURM_RESTART_COUNT" not in os.environ:
    register_optimizer_step_post_hook(warn)
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
