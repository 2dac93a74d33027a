"""Importing this makes TEST_DEVICE torch's default device, with a GPU for each rank."""

import contextlib
import os
import sys

import torch
from harness import RANK

DEVICE = os.environ.get("TEST_DEVICE", "cpu")
if DEVICE == "cuda":
    torch.cuda.set_device(RANK % torch.cuda.device_count())
    torch.set_default_device("cuda")


@contextlib.contextmanager
def expecting_races():
    """For a program that touches a tensor, on purpose, while hpcdl may be writing it."""
    simulation = sys.modules.get("simulated_kernels")
    number = simulation.number if simulation else lambda *_: None
    number("races are expected", 1)
    yield
    number("races are expected", -1)
