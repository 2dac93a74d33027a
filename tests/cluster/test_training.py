"""hpcdl's own collectives across two real Slurm nodes."""

import json
import re
import shutil
from pathlib import Path

import pytest

from support import ROOT, conda_prefix

ALLREDUCE = ("python", Path(__file__).with_name("allreduce.py"))


def places(directory):
    """Each rank's [rank, size, local rank, local size]."""
    return sorted(json.loads(path.read_text()) for path in directory.glob("rank*.json"))


def test_module_load_then_submit_trains_the_example(cluster, tmp_path):
    cluster.hpcdl("modules", "install", tmp_path / "modules")
    shutil.copytree(ROOT / "examples", cluster.directory / "examples")
    log = cluster.with_lmod(
        """
        module load hpcdl-pytorch
        hpcdl submit -N 2 --ntasks-per-node 2 --mpi-home "$1" --wait -- \
            python examples/pytorch_digits.py
        """,
        conda_prefix("mvapich"),
        MODULEPATH=tmp_path / "modules",
    ).stdout
    # One line: four ranks that trained apart would each print their own.
    [accuracy] = re.findall(r"test accuracy: ([0-9.]+)", log)
    assert float(accuracy) >= 0.95


@pytest.mark.parametrize("mpi", ["mvapich", "mpich", "openmpi"])
@pytest.mark.parametrize("launcher", ["srun", "mpiexec"])
def test_allreduce_on_two_nodes(cluster, launcher, mpi):
    cluster.submit(
        *("-N2", "--ntasks-per-node=2", "--launcher", launcher, "--mpi-home", conda_prefix(mpi)),
        *("--wait", "--", *ALLREDUCE),
    )
    assert places(cluster.directory) == [[rank, 4, rank % 2, 2] for rank in range(4)]


@pytest.mark.parametrize("launcher", ["srun", "mpiexec"])
def test_allreduce_on_uneven_nodes(cluster, launcher):
    cluster.submit(
        *("-N2", "--sbatch=--ntasks=3", "--launcher", launcher),
        *("--mpi-home", conda_prefix("mvapich"), "--wait", "--", *ALLREDUCE),
    )
    assert places(cluster.directory) == [[0, 3, 0, 2], [1, 3, 1, 2], [2, 3, 0, 1]]


@pytest.mark.parametrize(("mpi", "plugin"), [("mvapich", "pmix"), ("openmpi", "pmi2")])
def test_the_wrong_srun_plugin_makes_init_fail(cluster, tmp_path, mpi, plugin):
    """Each of these starts four worlds of one rank, and MPI itself does not complain."""
    stacks = tmp_path / "stacks.toml"
    stacks.write_text(f'[{mpi}]\nsrun_mpi = "{plugin}"\n')
    result = cluster.submit(
        *(
            "-N2",
            "--ntasks-per-node=2",
            "--mpi-home",
            conda_prefix(mpi),
            "--wait",
            "--",
            *ALLREDUCE,
        ),
        HPCDL_MPI_STACKS=stacks,
        status=1,
    )
    error = result.stdout.partition("Error: ")[2]
    assert re.search(r"\b4\b", error) and "MPI" in error and "--mpi=" in error, result.stdout
    assert places(cluster.directory) == []
