"""Describes the Python environment that hpcdl is running from, for a module to offer it."""

from __future__ import annotations

import json
import os
import runpy
import stat
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from hpcdl.cluster.errors import ClusterError

_FIND_PACKAGES = (
    "import importlib.util, json, sys; "
    "specs = {name: importlib.util.find_spec(name) for name in sys.argv[1:]}; "
    "print(json.dumps({name: spec and spec.origin for name, spec in specs.items()}))"
)


@dataclass(frozen=True)
class Installation:
    programs: Path
    horovod_names: Path
    python_version: tuple[int, int]
    torch_version: str
    accelerator: str
    needed_paths: tuple[Path, ...]


def current_installation() -> Installation:
    programs = Path(sys.executable).parent
    if os.pathsep in str(programs):
        raise ClusterError(f"{programs} cannot go on the PATH, because it has a colon")
    for program in ("python", "hpcdl"):
        if not os.access(programs / program, os.X_OK):
            raise ClusterError(
                f"a module offers one environment, but {programs} has no {program}; "
                "install hpcdl into a venv or a conda environment"
            )
    hpcdl, torch = _packages_of(programs / "python", "hpcdl", "torch")
    # Importing torch takes seconds, and a GPU build may not import on a login node.
    build = runpy.run_path(str(torch.with_name("version.py")))
    return Installation(
        programs=programs,
        horovod_names=hpcdl.with_name("compat"),
        python_version=(sys.version_info.major, sys.version_info.minor),
        torch_version=build["__version__"],
        accelerator=_accelerator(build.get("cuda"), build.get("hip")),
        needed_paths=(programs / "hpcdl", programs / "python", hpcdl, torch),
    )


def closed_to_others(paths: Iterable[Path]) -> list[Path]:
    """For each path that other users cannot read, the outermost thing that stops them."""
    closed = set()
    for path in map(Path.resolve, paths):
        steps = [*((folder, stat.S_IXOTH) for folder in path.parents), (path, stat.S_IROTH)]
        barriers = [step for step, permission in steps if not step.stat().st_mode & permission]
        if barriers:
            closed.add(min(barriers))
    return sorted(closed)


def _packages_of(python: Path, *names: str) -> list[Path]:
    # -I ignores PYTHONPATH and ~/.local, which the module's users will not have.
    answer = subprocess.run(
        [python, "-I", "-c", _FIND_PACKAGES, *names], capture_output=True, text=True
    )
    if answer.returncode != 0:
        raise ClusterError(f"{python} does not start on its own:\n{answer.stderr.strip()}")
    origins = json.loads(answer.stdout.splitlines()[-1])
    if missing := " ".join(name for name in names if not origins[name]):
        raise ClusterError(
            f"the module would lack {missing}, which {python} does not have "
            f"(PYTHONPATH and ~/.local do not count); run: {python} -m pip install {missing}"
        )
    return [Path(origins[name]) for name in names]


def _accelerator(cuda_version: str | None, hip_version: str | None) -> str:
    for name, version in (("rocm", hip_version), ("cuda", cuda_version)):
        if version:
            return name + ".".join(version.split(".")[:2])
    return "cpu"
