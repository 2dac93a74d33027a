"""The CUDA and ROCm variants compile and link with the vendors' compilers.

CUDA's kernels are compiled once, by an install in tests/packaging.
"""

import os
import shutil
import subprocess

import pytest

from support import HPCDL, ROOT, conda_prefix, require
from support.gpu import check_runtime_answers

pytestmark = pytest.mark.slow


def configure(folder, *options, **variables):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("HPCDL_", "HOROVOD_"))}
    command = ["cmake", "-S", ROOT, "-B", folder, "-DHPCDL_WERROR=ON", *options]
    env = {**inherited, **{name: str(value) for name, value in variables.items()}}
    return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)


def build(folder, configured, target):
    assert configured.returncode == 0, configured.stderr
    subprocess.run(["cmake", "--build", folder, "--target", target], check=True, timeout=280)


def test_cuda_from_horovods_variables_with_the_real_nccl_header(tmp_path):
    cuda = conda_prefix("cuda")
    variables = {
        "HOROVOD_GPU_OPERATIONS": "NCCL",
        "HOROVOD_CUDA_HOME": cuda,
        "HOROVOD_NCCL_HOME": cuda,
    }
    configured = configure(tmp_path, "-DHPCDL_GPU_ARCHITECTURES=8.0+PTX", **variables)
    build(tmp_path, configured, "nccl_abi_check")


def test_rocm(tmp_path):
    require(shutil.which("hipcc"), "needs hipcc")
    configured = configure(tmp_path, "-DHPCDL_GPU_ARCHITECTURES=gfx90a", HOROVOD_GPU="ROCM")
    build(tmp_path, configured, "gpu")
    library = tmp_path / "libhpcdl_gpu.so"
    assert b"gfx90a" in library.read_bytes()
    env = {**os.environ, "HPCDL_GPU_LIBRARY": str(library)}
    check_runtime_answers(subprocess.check_output([*HPCDL, "info", "--json"], env=env, timeout=60))


def test_horovod_with_mpi_checks_the_header_of_the_mpicc_on_the_path(tmp_path):
    mpich = conda_prefix("mpich")
    path = f"{mpich}/bin:{os.environ['PATH']}"
    configured = configure(tmp_path, HOROVOD_WITH_MPI=1, PATH=path)
    assert configured.returncode == 0, configured.stderr
    command = ["cmake", "--build", tmp_path, "--target", "mpi_abi_check", "--verbose"]
    assert f"{mpich}/include" in subprocess.check_output(command, text=True, timeout=120)


def test_another_nccl_interface_fails_the_build(tmp_path):
    cuda = conda_prefix("cuda")
    header = (cuda / "include" / "nccl.h").read_text()
    (tmp_path / "include").mkdir()
    (tmp_path / "include" / "nccl.h").write_text(
        header.replace("UNIQUE_ID_BYTES 128", "UNIQUE_ID_BYTES 64")
    )
    configure(tmp_path, HPCDL_GPU="cuda", HPCDL_GPU_HOME=cuda, HPCDL_NCCL_HOME=tmp_path)
    command = ["cmake", "--build", tmp_path, "--target", "nccl_abi_check"]
    built = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert built.returncode != 0 and "static assertion failed" in built.stderr


@pytest.mark.parametrize(
    ("variables", "reason"),
    [
        ({"HOROVOD_GPU_ALLREDUCE": "MPI", "HOROVOD_CUDA_HOME": "/nowhere"}, "needs nvcc"),
        ({"HOROVOD_ROCM_HOME": "/nowhere"}, "needs hipcc"),
        ({"HPCDL_GPU": "metal"}, "take cuda, rocm or none, not metal"),
        ({"HOROVOD_GPU_ALLREDUCE": "DDL"}, "not ddl"),
        ({"HOROVOD_NCCL_HOME": "/usr"}, "but no GPU"),
        ({"HPCDL_GPU_HOME": "/usr"}, "add HPCDL_GPU=cuda"),
        ({"HPCDL_GPU_ARCHITECTURES": "80"}, "add HPCDL_GPU=cuda"),
        ({"HOROVOD_BUILD_CUDA_CC_LIST": "80"}, "add HPCDL_GPU=cuda"),
        ({"HOROVOD_GPU_BROADCAST": "NCCL", "HOROVOD_CUDA_HOME": "/nowhere"}, "needs nvcc"),
    ],
)
def test_a_variant_that_cannot_be_built_fails(tmp_path, variables, reason):
    configured = configure(tmp_path, **variables)
    assert configured.returncode != 0
    assert reason in " ".join(configured.stderr.split())
