"""Lmod's Python interface."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Mapping, Sequence

from hpcdl.cluster.errors import ClusterError


def environment_with(modules: Sequence[str], environment: Mapping[str, str]) -> dict[str, str]:
    """What `environment` becomes once the modules are loaded, in order."""
    loaded = dict(environment)
    for module in modules:
        loaded = _load(module, loaded)
    return loaded


def _load(module: str, environment: Mapping[str, str]) -> dict[str, str]:
    if not module or module.startswith("-"):
        raise ClusterError(f"--module {module!r} is not the name of a module")
    lmod = environment.get("LMOD_CMD", "")
    if not os.access(lmod, os.X_OK):
        raise ClusterError("--module needs Lmod, but LMOD_CMD names no program in this shell")
    # Lmod's own env_modules_python loses the exit status, so a failed load would pass unseen.
    answer = subprocess.run([lmod, "python", "load", module], env=environment, capture_output=True)
    if answer.returncode != 0:
        raise ClusterError(f"cannot load module {module!r}:\n{os.fsdecode(answer.stderr).strip()}")
    return _apply(os.fsdecode(answer.stdout), environment)


def _apply(code: str, environment: Mapping[str, str]) -> dict[str, str]:
    """Lmod answers with code that edits os.environ, which is lent to it and then put back."""
    original = dict(os.environ)
    try:
        _replace_environment(environment)
        exec(code, {"os": os})
        return dict(os.environ)
    finally:
        _replace_environment(original)


def _replace_environment(environment: Mapping[str, str]) -> None:
    os.environ.clear()
    os.environ.update(environment)
