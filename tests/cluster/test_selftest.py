"""`hpcdl selftest` on a whole allocation."""

import re

from support import HPCDL
from support.slurm import on_lab


@on_lab()
def test_through_submit_it_speaks_once_for_all_nodes(cluster):
    shape = "-N2", "--ntasks-per-node=3", *cluster.launchers()["srun"]
    stages = [f"--stage={name}" for name in ("control", "kernels", "collectives", "failures")]
    log = cluster.submit(*shape, "--wait", "--", *HPCDL, "selftest", *stages).stdout
    assert "launch: 2 nodes, 3 ranks per node" in log and "mpi: MVAPICH" in log
    assert re.findall(r"passed +(\w+ +\d ranks?(?:, over \w+)?)", log) == [
        "versions    6 ranks",
        "control     6 ranks",
        "kernels     1 rank, over shared",
        "collectives 4 ranks, over MPI",
        "collectives 6 ranks, over MPI",
        "failures    6 ranks, over MPI",
        "failures    4 ranks, over Gloo",
    ], log


@on_lab()
def test_salloc_of_one_task_does_not_test_the_login_node(cluster):
    told = cluster.run("salloc", "-N1", *HPCDL, "selftest", "--stage=kernels").stdout
    assert "hosts: node1" in told and told.count("passed  versions") == 1, told
