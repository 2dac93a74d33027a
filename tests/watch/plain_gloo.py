"""Never imports hpcdl. Rank 1 misbehaves in one way after another, each until it is reported."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

RANK, LOG = int(os.environ["RANK"]), Path(sys.argv[1])


def await_report(words):
    while words not in LOG.read_text():
        time.sleep(0.05)


def load_batch():
    await_report("in load_batch")


if RANK == 1:
    await_report("for init_process_group")
dist.init_process_group("gloo")
pair = dist.new_group([1, 2])
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))

if RANK == 1:
    load_batch()
model(torch.ones(4)).sum().backward()

# Rank 0 waits for rank 2, which waits for the one to blame.
if RANK == 1:
    await_report("in group 1")
if RANK > 0:
    dist.broadcast(torch.ones(7), 1, pair)
dist.barrier()

if RANK == 1:
    await_report("for Work.wait")
    dist.send(torch.ones(1), 2)
if RANK == 2:
    dist.irecv(torch.ones(1), 1).wait()
if RANK == 0:
    await_report("for Work.wait")

if RANK == 1:
    waking = f'until grep -q "did not answer" "$0"; do sleep 0.1; done; kill -CONT {os.getpid()}'
    subprocess.Popen(["sh", "-c", waking, LOG])
    time.sleep(0.5)
    os.kill(os.getpid(), signal.SIGSTOP)
dist.all_reduce(torch.ones(9))

if RANK == 1:

    def crash():
        await_report("but recv")
        ctypes.string_at(0)

    threading.Thread(target=crash).start()
    dist.recv(torch.ones(1), 0)
dist.all_reduce(torch.ones(11))
