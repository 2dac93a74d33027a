"""Facts about this install and its surroundings. Imports no framework and starts no job."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import shutil
import sys
from pathlib import Path

import hpcdl
from hpcdl import _core
from hpcdl.common import settings
from hpcdl.common.errors import InitError
from hpcdl.runtime import discovery, gpu, gpu_aware_mpi, mpi
from hpcdl.system import nccl_library

Section = dict[str, object]


def collect() -> dict[str, Section]:
    return {
        "hpcdl": {
            "version": hpcdl.__version__,
            "location": str(Path(hpcdl.__file__).parent),
            "python": f"{platform.python_version()} ({sys.executable})",
            "compiler": _core.COMPILER,
            "simd": _core.SIMD,
            "devices": ", ".join(filter(None, ["cpu", gpu.vendor()])),
        },
        "packages": {name: _version_of(name) for name in ("numpy", "torch", "mpi4py")},
        "mpi": _mpi(),
        "gpu": _gpu(),
        "cluster": {
            "launcher": _launcher(),
            "sbatch": shutil.which("sbatch"),
            "lmod": os.environ.get("LMOD_CMD"),
        },
        "settings": dict(map(_setting, settings.ALL)),
    }


def _version_of(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def _mpi() -> Section:
    try:
        loaded = mpi.load()
    except InitError as error:
        return {"library": None, "problem": f"{error}. One node needs no MPI."}
    found = loaded.found
    return {"library": str(found.library), "found": found.reason, "version": loaded.name}


def _gpu() -> Section:
    vendor = gpu.vendor()
    if not vendor:
        return {"build": None, "route": "through the framework's copies on the CPU"}
    section: Section = {"build": f"{vendor} {_core.GPU_VERSION}".strip()}
    try:
        section["visible"] = gpu.device_runtime().device_count()
    except (InitError, RuntimeError) as error:
        section["visible"] = f"none: {error}"
    try:
        nccl, wanted = nccl_library.load(vendor), settings.GPU_ROUTE.get()
    except InitError as error:
        return {**section, "problem": str(error)}
    no_mpi = gpu_aware_mpi.why_not_before_start(vendor)
    best = "staged" if no_mpi else "mpi, if that starts the job"
    if nccl.library and (no_mpi or not gpu_aware_mpi.is_preferred()):
        best = f"nccl, or for ranks that share a GPU, {best}"
    is_missing = {"nccl": not nccl.library, "mpi": no_mpi}.get(wanted)
    problem = f"HPCDL_GPU_ROUTE is {wanted}, which is not available here"
    return {
        **section,
        "nccl": f"{nccl.library.version}: {nccl.source}" if nccl.library else f"no: {nccl.source}",
        "gpu-aware mpi": f"no: {no_mpi}" if no_mpi else "yes",
        "route": best if wanted == "auto" else wanted,
        **({"problem": problem} if is_missing else {}),
    }


def _launcher() -> str:
    try:
        return discovery.discover(os.environ).launcher
    except InitError as error:
        return str(error)


def _setting(setting: settings.Setting[str] | settings.Setting[int]) -> tuple[str, object]:
    try:
        return setting.variables[0], setting.get()
    except InitError as error:
        return setting.variables[0], f"invalid: {error}"
