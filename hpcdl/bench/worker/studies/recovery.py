"""One rank of the job that bench/recovery.py times. Its files hold readings of the clock."""

from __future__ import annotations

import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

_KILL_STEP = 10
_WIDTH, _BATCH = 512, 32


def main(library: str, folder: str) -> None:
    torch.manual_seed(0)
    layers = (each for _ in range(4) for each in (nn.Linear(_WIDTH, _WIDTH), nn.ReLU()))
    model = nn.Sequential(*layers)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    {"hpcdl": _in_hpcdl, "torchrun": _under_torchrun}[library](model, optimizer, Path(folder))


def _in_hpcdl(model: nn.Module, plain: Optimizer, folder: Path) -> None:
    import hpcdl.torch as hvd

    hvd.init()
    optimizer = hvd.DistributedOptimizer(plain, model.named_parameters())

    @hvd.elastic.run
    def train(state: hvd.elastic.TorchState) -> None:
        resumes = state.step > 0
        while state.step <= _KILL_STEP:
            _step(model, optimizer, state.step, hvd.rank(), resumes, folder)
            state.step += 1
            state.commit()

    train(hvd.elastic.TorchState(model, optimizer, step=0))


def _under_torchrun(model: nn.Module, optimizer: Optimizer, folder: Path) -> None:
    # A store for each attempt: in torchrun's own, Gloo would find the dead ranks' addresses.
    store = folder / f"store.{os.environ['TORCHELASTIC_RESTART_COUNT']}"
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=size)
    checkpoint = folder / "checkpoint"
    if resumes := checkpoint.exists():
        saved = torch.load(checkpoint)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    parallel = nn.parallel.DistributedDataParallel(model)
    for step in range(_KILL_STEP if resumes else 0, _KILL_STEP + 1):
        if step == _KILL_STEP and rank == 0 and not resumes:
            torch.save(
                {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, checkpoint
            )
        _step(parallel, optimizer, step, rank, resumes, folder)
    while len(list(folder.glob("resumed.*"))) < size:
        time.sleep(0.05)
    os._exit(0)  # taking Gloo down is no part of the measurement, and a rank can hang in it


def _step(
    model: nn.Module, optimizer: Optimizer, step: int, rank: int, resumes: bool, folder: Path
) -> None:
    if step == _KILL_STEP and rank == 0 and not resumes:
        (folder / "killed").write_text(repr(time.monotonic()))
        os.kill(os.getpid(), signal.SIGKILL)
    optimizer.zero_grad()
    model(torch.randn(_BATCH, _WIDTH)).square().mean().backward()
    optimizer.step()
    if resumes and step == _KILL_STEP:
        (folder / f"resumed.{rank}").write_text(repr(time.monotonic()))
