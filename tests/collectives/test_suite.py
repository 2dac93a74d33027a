"""Runs the cases of suite/ over every transport, one job for each configuration.

TEST_CASES=text runs only the cases whose names contain it, and TEST_SEEDS=n more random programs.
"""

from pathlib import Path

import pytest

from support import framework_variables
from support.gpu import simulated_gpus, torch_gpus
from support.ranks import run_ranks

SUITE = Path(__file__).parent / "suite" / "run_cases.py"
FLAT = {"HPCDL_TRANSPORT": "mpi"}
TINY = {"HPCDL_CHUNK_BYTES": "200", "HPCDL_CACHE_CAPACITY": "3"}
SMALL = {"HPCDL_CHUNK_BYTES": "3000", "HPCDL_CACHE_CAPACITY": "3"}
FORCED = {"HPCDL_MPI_COLLECTIVES": "always"}
TABLE = {"HPCDL_MPI_COLLECTIVES": "allreduce:100-64KiB,alltoall:0-,allgather:1KiB-,broadcast:65-"}
NO_CACHE = {"HPCDL_CACHE_CAPACITY": "0"}

# The front end, the launcher, each rank's node, and settings.
CONFIGURATIONS = [
    ("numpy", "plain", "a", {}),
    ("numpy", "hpcdl", "aa", NO_CACHE),
    ("numpy", "hpcdl", "aaa", TINY),
    ("numpy", "hpcdl", "aaaaa", {}),
    ("numpy", "sockets", "ab", {}),
    ("numpy", "sockets", "aaab", SMALL),
    pytest.param("numpy", "gloo", "aba", {}, marks=pytest.mark.slow),
    ("numpy", "mvapich", "aaa", FLAT),
    ("numpy", "mvapich", "aabb", {}),
    ("numpy", "mpich", "a", FLAT),
    ("numpy", "mpich", "aa", FLAT),
    ("numpy", "mpich", "aabcc", {}),
    ("numpy", "openmpi", "aaaaa", FLAT),
    ("numpy", "openmpi", "ababa", {}),
    ("numpy", "mvapich", "ab", FORCED),
    ("numpy", "mpich", "abc", FORCED),
    ("numpy", "openmpi", "aab", FORCED),
    ("torch", "hpcdl", "aa", {}),
    ("torch", "mpich", "abb", TABLE),
    pytest.param("tensorflow", "mpich", "abb", {}, marks=pytest.mark.slow),
    pytest.param("mxnet", "mpich", "abb", {}, marks=pytest.mark.slow),
]
# Seven ranks make process sets of every smaller size, and are too many for the whole suite.
EVERY_SIZE = [
    ("hpcdl", "aaaaaaa", {}),
    ("hpcdl", "aaaaaa", SMALL),
    ("sockets", "aaabbcc", {}),
    pytest.param("mpich", "aaaaaaa", FLAT, marks=pytest.mark.slow),
    pytest.param("openmpi", "abababa", {}, marks=pytest.mark.slow),
]


def label(value):
    if not isinstance(value, dict):
        return value
    return (
        ",".join(f"{name.partition('_')[2].lower()}={text}" for name, text in value.items())
        or "defaults"
    )


@pytest.mark.parametrize(("front_end", "launcher", "nodes", "settings"), CONFIGURATIONS, ids=label)
def test_collectives(front_end, launcher, nodes, settings):
    check_suite(front_end, launcher, nodes, {**framework_variables(front_end), **settings})


@pytest.mark.parametrize(("launcher", "nodes", "settings"), EVERY_SIZE, ids=label)
def test_adasum_on_every_size_up_to_seven(launcher, nodes, settings):
    check_suite("numpy", launcher, nodes, {"TEST_CASES": "up_to_seven", **settings})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("route", "launcher", "nodes", "settings"),
    [
        ("staged", "plain", "a", {}),
        ("staged", "hpcdl", "aaa", {}),
        ("staged", "mpich", "abb", {"TEST_SHARE_GPU": "1"}),  # this MPICH is not GPU-aware
        ("mpi", "mpich", "aab", {}),
        ("nccl", "mpich", "aab", {}),
    ],
    ids=label,
)
def test_simulated_gpu(route, launcher, nodes, settings):
    check_suite("simulated", launcher, nodes, {**simulated_gpus(route), **settings})


@pytest.mark.parametrize("route", ["staged", "nccl", "mpi"])
def test_cuda(route):
    launcher, variables = torch_gpus(route)
    for nodes in ("aa", "aaa"):
        check_suite("cuda", launcher, nodes, variables)


def check_suite(front_end, launcher, nodes, variables):
    env = {"TEST_FRONT_END": front_end, **variables}
    job = run_ranks(len(nodes), SUITE, launcher=launcher, nodes=nodes, env=env, check=False)

    failures = {}
    for rank, reports in enumerate(job.reports):
        for case, last in {report["case"]: report for report in reports}.items():
            if last["state"] in ("started", "failed"):
                failures.setdefault(case, {})[rank] = last.get("error", "It did not return.")
    problems = [
        f"{case} failed on ranks {list(errors)}. On rank {min(errors)}:\n{errors[min(errors)]}"
        for case, errors in failures.items()
    ]
    if problems or any(job.returncodes):
        summary = f"exit codes {job.returncodes}"
        pytest.fail("\n".join([*problems, summary, job.output]), pytrace=False)
    assert all(job.reports), "no case ran"
    assert all(report["state"] != "interrupted" for each in job.reports for report in each)
