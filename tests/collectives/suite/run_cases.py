"""Runs the self-test's cases and those of this folder on this rank, and reports how each went."""

import importlib
import os

from front_ends import FRONT_ENDS
from harness import init, report

from hpcdl.selftest.cases.running import run_cases
from hpcdl.selftest.cases.world import CASES, World

SHIPPED = ("reductions", "movement", "sizes", "adasum")
OWN = ("movement", "forms", "messages", "matching", "mismatches", "process_sets", "joining")
OWN += ("sharing", "adasum", "economy", "properties")

for module in [*(f"hpcdl.selftest.cases.{topic}" for topic in SHIPPED), *OWN]:
    importlib.import_module(module)
init()
world, only = World(FRONT_ENDS[os.environ["TEST_FRONT_END"]]()), os.environ.get("TEST_CASES", "")
run_cases(world, [name for name in CASES if only in name], report, init)
