"""Under `--backend hpcdl`, keeps the ranks of a script from each training alone."""

from __future__ import annotations

import glob
import os
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from hpcdl.common import settings
from hpcdl.common.errors import InitError

_GPU_FILES = ("/dev/nvidia[0-9]*", "/dev/kfd", "/dev/dxg")
_hooks: list[Any] = []


def prevent() -> None:
    """For when torch is imported."""
    if not _may_have_gpu():
        # Without it, Accelerate makes no group on CPUs. Trainer is built on Accelerate.
        os.environ.setdefault("ACCELERATE_USE_CPU", "true")
    _hooks.append(register_optimizer_step_pre_hook(_check))


def stop_checking() -> None:
    """For when there is a group."""
    while _hooks:
        _hooks.pop().remove()


def _may_have_gpu() -> bool:
    """Asking torch would start the driver, before the script has chosen its GPUs or forked."""
    is_built_for_one = torch.version.cuda or torch.version.hip
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") == ""
    return bool(is_built_for_one and not is_hidden and any(map(glob.glob, _GPU_FILES)))


class _Checked:
    is_done = False


def _check(*_: object) -> None:
    if _Checked.is_done:
        return
    from hpcdl.runtime import discovery, session

    if session.place is None and not settings.SEPARATE_WORLDS.get():
        launch = discovery.discover(os.environ)
        if launch.size != 1:
            raise InitError(
                "the backend is hpcdl, but this script trains without a process group, so each "
                f"rank of {launch.launcher} would train alone. Call init_process_group(); give "
                "Lightning devices= and num_nodes=; on CPUs give Accelerate cpu=True. If separate "
                "trainings are meant, as in a sweep, set HPCDL_SEPARATE_WORLDS=1"
            )
    _Checked.is_done = True
