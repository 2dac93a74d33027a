"""How ranks get GPUs: real ones, or the simulated one of tests/gpu/double."""

import functools
import os
import subprocess
import textwrap

import pytest

import hpcdl
from hpcdl.runtime import gpu, gpu_aware_mpi

from support import ROOT, conda_prefix
from support.ranks import run_ranks

SOURCES = ROOT / "tests" / "gpu" / "double"
BUILT = ROOT / "build" / "simulated-gpu"


def _build(name, sources, *options):
    target = BUILT / name
    folders = [SOURCES, *(ROOT / "csrc" / each for each in ("common", "device", "kernels"))]
    newest = max(path.stat().st_mtime for folder in folders for path in folder.iterdir())
    if not target.exists() or target.stat().st_mtime < newest:
        BUILT.mkdir(parents=True, exist_ok=True)
        flags = ["-std=c++17", "-O1", "-ffp-contract=off", "-shared", "-fPIC", "-pthread"]
        flags += ["-Wall", "-Wextra", "-Werror", f"-I{SOURCES}", f"-I{ROOT / 'csrc'}"]
        compiler = os.environ.get("CXX", "c++")
        partial = BUILT / f"{name}.{os.getpid()}"  # another worker may be using the target
        command = [compiler, *flags, *sources, *options, "-o", partial]
        subprocess.run(command, check=True, timeout=280)
        partial.replace(target)
    return str(target)


@functools.cache
def _device():
    sources = [SOURCES / f"{name}.cpp" for name in ("kernels", "device", "nccl")]
    return _build("device.so", sources)


@functools.cache
def _gpu_aware_mpi():
    mpich = conda_prefix("mpich")
    link = ["-Wl,--no-as-needed", _device(), f"-Wl,-rpath,{mpich}/lib", f"{mpich}/lib/libmpi.so"]
    return _build("mpi.so", [SOURCES / "gpu_aware_mpi.cpp"], f"-isystem{mpich}/include", *link)


def simulated_gpus(route):
    """Variables that leave `route` as the best one. The route "mpi" needs the launcher "mpich"."""
    return {
        "HPCDL_GPU_LIBRARY": _device(),
        "HPCDL_NCCL_LIBRARY": _device() if route == "nccl" else "none",
        "HPCDL_GPU_WINDOW_BYTES": str(1 << 20),
        **({"HPCDL_MPI_LIBRARY": _gpu_aware_mpi()} if route == "mpi" else {}),
    }


def run_on_simulated_gpus(route, size, snippet, *, env=(), **options):
    """As `run_ranks`, with a GPU for each rank, after `init()`."""
    start = "import simulated_gpu as gpu\nfrom simulated_gpu import api, array, number\n"
    start += "gpu.choose(RANK)\ninit()\n"
    options.setdefault("launcher", "mpich" if route == "mpi" else "by hand")
    variables = {**simulated_gpus(route), **dict(env)}
    return run_ranks(size, start + textwrap.dedent(snippet), env=variables, **options)


def real_gpus(route):
    """Skips, also in CI, where there is no GPU or hpcdl was built for none."""
    if not hpcdl.cuda_built() and not hpcdl.rocm_built():
        pytest.skip("needs a GPU build: HPCDL_GPU=cuda scripts/test")
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("needs a GPU, and a torch that sees it")
    if route == "mpi" and (reason := gpu_aware_mpi.why_not_before_start(gpu.vendor())):
        pytest.skip(f"needs a GPU-aware MPI on the PATH: {reason}")
    return {"HPCDL_GPU_ROUTE": route, "TEST_OWN_NCCL_HOST": "1"}
