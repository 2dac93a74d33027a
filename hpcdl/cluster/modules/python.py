"""Refuses a Python that the loaded hpcdl module cannot serve."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from hpcdl.cluster.errors import ClusterError

_PRINT_VERSION = "import sys; print('%d.%d' % sys.version_info[:2])"


def check_module_python(
    environment: Mapping[str, str], program: str = "", directory: Path = Path()
) -> None:
    """Raises ClusterError if the job's Python is not the version that the module was built for.

    The compiled core and the frameworks load into that one version only.
    """
    built_for = environment.get("HPCDL_MODULE_PYTHON")
    python = _python_of(program, directory, environment) if built_for else None
    if python is None:
        return
    try:
        answer = subprocess.run(
            [python, "-S", "-c", _PRINT_VERSION],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
        )
    except OSError as error:
        raise ClusterError(f"{python} does not start: {error}") from error
    if answer.returncode != 0:
        raise ClusterError(f"{python} does not start:\n{os.fsdecode(answer.stderr).strip()}")
    version = os.fsdecode(answer.stdout).strip()
    if version != built_for:
        raise ClusterError(
            f"the hpcdl module is built for Python {built_for}, but {python} is Python {version}. "
            f"Use an environment with Python {built_for}, look for a py{version.replace('.', '')} "
            "variant with `module avail hpcdl`, or unload the module and install hpcdl into "
            "your environment"
        )


def _python_of(program: str, directory: Path, environment: Mapping[str, str]) -> str | None:
    """`program` if it is a Python, or else the one that a script would find on the PATH."""
    names = ["python", "python3"]
    if re.fullmatch(r"python[0-9.]*", Path(program).name):
        names = [str(directory.absolute() / program) if os.sep in program else program]
    folders = os.get_exec_path(environment)
    found = (shutil.which(name, path=path) for path in folders for name in names)
    return next(filter(None, found), None)
