"""Runs each case_* function of the modules in TEST_MODULES, in a runtime of its own."""

import importlib
import os
import traceback
import warnings

import torch
import torch_device  # noqa: F401
from harness import SIZE, init, report

import hpcdl.torch as hvd

if SIZE > 2:  # so that these tiny gradients travel during the backward pass, as large ones do
    os.environ["HPCDL_FUSION_BYTES"] = "100"
warnings.filterwarnings("error", "backward.. returns before")
for module in map(importlib.import_module, os.environ["TEST_MODULES"].split()):
    for name, case in list(vars(module).items()):
        if not name.startswith("case_") or os.environ.get("TEST_CASES", "") not in name:
            continue
        report([name, "It did not return."])
        torch.set_default_dtype(torch.float64)
        init()
        try:
            case()
            report([name, None])
        except Exception:
            report([name, traceback.format_exc()])
        hvd.shutdown()
