"""Imports DeepSpeed for fork_server.py, on whose stdout it would otherwise announce the CPU."""

import importlib
import os

os.environ["DS_ACCELERATOR"] = "cpu"
# It would spend a minute on compiling an allreduce for inference.
importlib.import_module("deepspeed").ops.__compatible_ops__["deepspeed_shm_comm"] = False
