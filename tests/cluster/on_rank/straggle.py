"""Rank 1 is slow until the file `stop` exists. Then all ranks print long tracebacks at once."""

import os
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist


def load_batch():
    time.sleep(0.2)


def fail(depth):
    exec(compile(f"fail({depth - 1})" if depth else "1 / 0", f"<rank{RANK}.{depth}>", "exec"))


dist.init_process_group(sys.argv[1])
RANK, stops = dist.get_rank(), torch.zeros(1)
print(f"out of {RANK}")
os.write(2, f"error of {RANK}\n".encode())
while not stops:
    if RANK == 1:
        load_batch()
    stops[0] = Path("stop").exists()
    dist.all_reduce(stops)
    Path("running").touch()
fail(40)
