"""Runs on each rank: every public function of the modules in TEST_MODULES, in one job."""

import importlib
import inspect
import os
import traceback

import torch.distributed as dist
import torch_device  # noqa: F401
from harness import report

if os.environ.get("TEST_IMPORT_HPCDL"):
    import hpcdl.torch  # noqa: F401

dist.init_process_group("hpcdl")
for module in map(importlib.import_module, os.environ["TEST_MODULES"].split()):
    for name, case in list(vars(module).items()):
        if inspect.isfunction(case) and case.__module__ == module.__name__ and name[0] != "_":
            try:
                report([name, case()])  # a case returns a text to say why it was skipped
            except Exception:
                traceback.print_exc()
dist.destroy_process_group()
