"""One rank of a regression with momentum, on hpcdl or on plain DDP. Saves weights.npy."""

import argparse
import multiprocessing
import os
import subprocess
import sys
import time

import numpy as np

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--ddp", metavar="BACKEND", help="in place of hpcdl.init()")
parser.add_argument("--stops", type=int, default=0, help="so many runs dawdle until preempted")
parser.add_argument("--warn", action="store_true", help="those runs signal the batch shell")
arguments = parser.parse_args()
RESTARTS = int(os.environ.get("SLURM_RESTART_COUNT", 0))

if arguments.ddp:
    import torch
    import torch.distributed as dist

    dist.init_process_group(arguments.ddp)
    rank = dist.get_rank()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1, bias=False).double())
else:
    import hpcdl

    hpcdl.init()
    rank = hpcdl.rank()
    print(f"{hpcdl.size()} ranks on {hpcdl.cross_size()} nodes")


def batch(step):
    inputs = np.random.default_rng([step, rank]).normal(size=(8, 4))
    return inputs, inputs @ [1.0, -2.0, 3.0, 0.5]


def mean_gradient(weights, inputs, targets):
    if not arguments.ddp:
        return hpcdl.allreduce(2 * inputs.T @ (inputs @ weights - targets) / len(inputs))
    model.module.weight.data[0] = torch.from_numpy(weights)
    model.zero_grad()
    (model(torch.from_numpy(inputs))[:, 0] - torch.from_numpy(targets)).square().mean().backward()
    return model.module.weight.grad[0].numpy()


state = {"step": 0, "weights": np.zeros(4), "velocity": np.zeros(4)}
if arguments.stops:
    import hpcdl

    state = hpcdl.load_checkpoint("checkpoint") or state
first = state["step"]
with multiprocessing.get_context("fork").Pool(1) as loader:
    for inputs, targets in loader.imap(batch, range(first, arguments.steps)):
        gradient = mean_gradient(state["weights"], inputs, targets)
        state["velocity"] = 0.9 * state["velocity"] + gradient
        state["weights"] = state["weights"] - 0.01 * state["velocity"]
        state["step"] += 1
        if arguments.stops and hpcdl.preempted():
            hpcdl.save_checkpoint(state, "checkpoint")
            sys.stdout.write(f"run {RESTARTS} saved at step {state['step']}\n")
            break
        if arguments.stops > RESTARTS and state["step"] >= first + 3:
            if rank == 0 and state["step"] == first + 3:
                print("dawdling")
                if arguments.warn:
                    job = os.environ["SLURM_JOB_ID"]
                    subprocess.run(["scancel", "--batch", "--signal=USR1", job], check=True)
            time.sleep(1)

if rank == 0 and state["step"] == arguments.steps:
    np.save("weights.npy", state["weights"])
if arguments.ddp:
    assert arguments.stops or arguments.ddp == "hpcdl" or "hpcdl.runtime" not in sys.modules
    dist.barrier()
    dist.destroy_process_group()
