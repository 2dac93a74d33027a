"""Runs the cases in TEST_NAMES, each in a runtime of its own."""

import importlib
import os
import traceback

from harness import init, report

import hpcdl

cases = {}
for name in os.environ["TEST_NAMES"].split():
    module, function = name.split(".")
    cases[name] = getattr(importlib.import_module(module), function)

for name, case in cases.items():
    report([name, "It did not return."])
    init()
    try:
        case()
        report([name, None])
    except Exception:
        report([name, traceback.format_exc()])
    hpcdl.shutdown()
