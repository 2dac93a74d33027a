"""A real Spack builds py-hpcdl against an external MVAPICH and this environment's packages."""

import os
import platform
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from support import HPCDL, conda_prefix, require

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

LMOD = Path(os.environ.get("LMOD_PKG", "/usr/share/lmod/lmod"))
PYTHON_PACKAGES = (
    *("click", "cloudpickle", "jinja2", "msgspec", "numpy", "platformdirs", "pyyaml", "rich"),
    *("tomli-w", "torch", "pip", "pybind11", "scikit-build-core", "wheel"),
)
JOB = """
import torch, hpcdl, horovod.torch as hvd
hvd.init()
total = hvd.allreduce(torch.tensor(hvd.rank() + 1), op=hvd.Sum).item()
print(f"sum {total} by {hpcdl.__file__}\\n", end="")
"""


@pytest.fixture(scope="module")
def environment(spack):
    externals = {
        f"py-{name}@{version(name).partition('+')[0]}": sys.prefix for name in PYTHON_PACKAGES
    }
    externals.update({f"{name}@{version(name)}": sys.prefix for name in ("cmake", "ninja")})
    externals[f"python@{platform.python_version()}"] = sys.base_prefix
    externals["mvapich@4.1"] = conda_prefix("mvapich")
    spack.declare_externals(
        {re.sub(r"(py-torch.*)", r"\1~cuda", spec): prefix for spec, prefix in externals.items()}
    )
    folder = spack.environment("cpu-mvapich")
    spack.run("-e", folder, "install")
    return folder


@pytest.fixture
def with_modules(environment, tmp_path):
    require((LMOD / "init" / "bash").is_file(), f"needs Lmod in {LMOD}")

    def run(script, *arguments):
        script = f"source {LMOD}/init/bash; set -e; module use {environment}/modules/Core\n{script}"
        result = subprocess.run(
            ["bash", "-c", script, "bash", *arguments],
            cwd=tmp_path,
            env={"PATH": "/usr/bin:/bin", "HOME": str(tmp_path)},
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    return run


def test_two_ranks_run_through_the_module(spack, with_modules):
    output = with_modules(
        """
        module load hpcdl-pytorch
        mpiexec -n 2 python -c "$1"
        horovodrun -np 2 python -c "$1"
        hpcdl submit -N 2 --dry-run -- python -c pass
        """,
        JOB,
    )
    assert output.count(f"sum 3 by {spack.folder}/store/") == 4
    assert f"HPCDL_MPI_HOME={conda_prefix('mvapich')}" in output


def test_the_names_are_those_that_hpcdl_writes(environment, tmp_path):
    options = ["--framework=pytorch", "--format=lua", "--mpi-home", conda_prefix("mvapich")]
    subprocess.run([*HPCDL, "modules", "install", tmp_path, *options], check=True, timeout=120)

    def names(tree):
        return {path.relative_to(tree) for path in tree.glob("hpcdl-*/*.lua")}

    assert len(names(tmp_path)) == 2
    assert names(environment / "modules" / "Core") == names(tmp_path)


def test_the_two_names_swap_and_unloading_gives_back_the_users_values(environment, with_modules):
    (full,) = (environment / "modules" / "Core").glob("hpcdl-pytorch-*")
    output = with_modules(
        """
        export HPCDL_MPI_HOME=own
        module load hpcdl-pytorch; module load "$1"; module unload "$1"
        echo "$HPCDL_MPI_HOME $PATH [$PYTHONPATH$LOADEDMODULES]"
        """,
        full.name,
    )
    assert output == "own /usr/bin:/bin []\n"


def test_a_venv_keeps_its_own_torch(with_modules, tmp_path):
    output = with_modules(
        """
        module load hpcdl-pytorch
        python -m venv --without-pip own; source own/bin/activate
        touch "$(echo own/lib/python*/site-packages)/torch.py"
        python -c 'import hpcdl._core, horovod, torch; print(torch.__file__)'
        """
    )
    assert output.startswith(str(tmp_path / "own"))


def test_spack_test_run(spack, environment):
    spack.run("-e", environment, "test", "run", "--alias", "hpcdl", "py-hpcdl")
    log = spack.run("-e", environment, "test", "results", "--logs", "hpcdl")
    for name in ("test_allreduce", "test_mpi_allreduce", "test_imports"):
        assert f"PASSED: PyHpcdl::{name}" in log
