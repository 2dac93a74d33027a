"""Runs cases/ on real ranks. A framework is slow to import, so each job has many cases.

TEST_CASES=text picks cases by name.
"""

import functools
import os
import re
from pathlib import Path

import pytest

from support import framework_variables
from support.ranks import run_ranks

pytestmark = pytest.mark.slow

CASES = Path(__file__).parent / "cases"
KERAS = ["keras_training", "keras_callbacks"]
XLA = {"TF_XLA_FLAGS": "--tf_xla_enable_xla_devices"}
# The framework, the modules of cases, and variables.
SETUPS = {
    "tensorflow": ("tensorflow", ["tf_collectives", "tf_training", *KERAS, "keras_on_tf"], XLA),
    "tf-keras": ("tensorflow", [*KERAS, "keras_on_tf", "keras_2"], {"TF_USE_LEGACY_KERAS": "1"}),
    "keras-on-torch": ("tensorflow", [*KERAS, "keras_on_torch"], {"KERAS_BACKEND": "torch"}),
    "mxnet": ("mxnet", ["mx_training"], {}),
}
# Two ranks run every case; three, on two nodes, those named case_any_size_*.
JOBS = {"aa": ("hpcdl", "case_", "4"), "aab": ("mpich", "case_any_size_", "1")}
# Whatever depends on the number of ranks is the same code for tf-keras as for Keras 3.
RUNS = [
    (setup, nodes) for setup in SETUPS for nodes in JOBS if (setup, nodes) != ("tf-keras", "aab")
]


def names_in(setup, nodes):
    sources = {module: (CASES / f"{module}.py").read_text() for module in SETUPS[setup][1]}
    return [
        f"{module}.{name}"
        for module, source in sources.items()
        for name in re.findall(rf"^def ({JOBS[nodes][1]}\w+)", source, re.M)
        if os.environ.get("TEST_CASES", "") in f"{module}.{name}"
    ]


@functools.cache
def job_of(setup, nodes):
    (framework, _, variables), (launcher, _, threads) = SETUPS[setup], JOBS[nodes]
    env = {**framework_variables(framework), "KERAS_BACKEND": "tensorflow", **variables}
    env |= {"TEST_NAMES": " ".join(names_in(setup, nodes)), "TF_NUM_INTEROP_THREADS": threads}
    options = {"launcher": launcher, "nodes": nodes, "env": env, "check": False, "timeout": 270}
    return run_ranks(len(nodes), CASES / "run_cases.py", **options)


@pytest.mark.parametrize(
    ("setup", "nodes", "name"),
    [(setup, nodes, name) for setup, nodes in RUNS for name in names_in(setup, nodes)],
)
def test_case(setup, nodes, name):
    job = job_of(setup, nodes)
    errors = [dict(reports).get(name, "It never started.") for reports in job.reports]
    report = "\n".join(f"rank {rank}: {error}" for rank, error in enumerate(errors) if error)
    if any(job.returncodes) and name == names_in(setup, nodes)[0]:
        report += f"\nexit codes {job.returncodes}\n{job.output}"
    if report:
        pytest.fail(report, pytrace=False)
