"""Runs the modules in cases/, many to a job, since importing torch is most of the time."""

import ast
import functools
import importlib.metadata
from pathlib import Path

import pytest
from packaging.version import Version

from support.forked import TORCH, run_forked
from support.gpu import torch_gpus
from support.ranks import run_ranks

CASES = Path(__file__).parent / "cases"
AUTOLOADS = Version(importlib.metadata.version("torch")) >= Version("2.5")
MODULES = ("collectives", "contract", "overlap", "mismatches", "training")
NAMES = [
    node.name
    for module in MODULES
    for node in ast.parse((CASES / f"{module}.py").read_text()).body
    if isinstance(node, ast.FunctionDef) and not node.name.startswith("_")
]
JOBS = [
    pytest.param(3, "by hand", "", id="one-node"),
    pytest.param(4, "mvapich", "abab", id="two-nodes", marks=pytest.mark.slow),
    pytest.param(3, "cuda", "", id="cuda"),
]


@functools.cache
def run_job(size, launcher, nodes):
    variables = {
        "TEST_MODULES": " ".join(MODULES),
        "TEST_IMPORT_HPCDL": "" if AUTOLOADS else "1",
    }
    if launcher == "cuda":
        launcher, on_gpus = torch_gpus("nccl")
        variables.update(on_gpus, TEST_DEVICE="cuda")
    script = CASES / "run_cases.py"
    if launcher == "by hand":
        return run_forked(size, script, TORCH, env=variables, check=False, timeout=240)
    return run_ranks(
        size, script, launcher=launcher, nodes=nodes, env=variables, check=False, timeout=240
    )


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(("size", "launcher", "nodes"), JOBS)
def test_case(size, launcher, nodes, name):
    job = run_job(size, launcher, nodes)
    passed = [dict(reports) for reports in job.reports]
    assert all(name in each for each in passed), f"failed or was not reached:\n{job.output}"
    if passed[0][name]:
        pytest.skip(passed[0][name])


@pytest.mark.parametrize(("size", "launcher", "nodes"), JOBS)
def test_the_job_ends_cleanly(size, launcher, nodes):
    job = run_job(size, launcher, nodes)
    assert not any(job.returncodes) and "Traceback" not in job.output, job.output
