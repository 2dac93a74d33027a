"""Lmod's Python interface, which Environment Modules has too."""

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


def is_set_up(environment: Mapping[str, str]) -> bool:
    return _program(environment) is not None


def loaded_name(module: str, environment: Mapping[str, str]) -> str:
    """`gcc/12.2` for `gcc`, if that is the version which is loaded."""
    loaded = environment.get("LOADEDMODULES", "").split(":")
    return next((name for name in loaded if f"{name}/".startswith(f"{module}/")), module)


def family_member(family: str, environment: Mapping[str, str]) -> str | None:
    """The loaded module of a family such as `compiler` or `mpi`."""
    name = environment.get(f"LMOD_FAMILY_{family.upper()}")
    return loaded_name(name, environment) if name else None


def _program(environment: Mapping[str, str]) -> str | None:
    programs = (environment.get(name, "") for name in ("LMOD_CMD", "MODULES_CMD"))
    return next((program for program in programs if os.access(program, os.X_OK)), None)


def _load(module: str, environment: Mapping[str, str]) -> dict[str, str]:
    if not module or module.startswith("-"):
        raise ClusterError(f"--module {module!r} is not the name of a module")
    program = _program(environment)
    if program is None:
        raise ClusterError(
            "--module needs Lmod or Environment Modules, but neither LMOD_CMD nor MODULES_CMD "
            "names a program in this shell"
        )
    # Lmod's own env_modules_python loses the exit status, so a failed load would pass unseen.
    answer = subprocess.run(
        [program, "python", "load", module], env=environment, capture_output=True
    )
    loaded = _apply(os.fsdecode(answer.stdout), environment) if answer.returncode == 0 else None
    if loaded is None:
        raise ClusterError(f"cannot load module {module!r}:\n{os.fsdecode(answer.stderr).strip()}")
    return loaded


def _apply(code: str, environment: Mapping[str, str]) -> dict[str, str] | None:
    """The answer is code that edits os.environ, which is lent to it and then put back.

    Environment Modules reports a failure only in that code; the result is then None.
    """
    original = dict(os.environ)
    names: dict[str, object] = {"os": os, "_mlstatus": True}
    try:
        _replace_environment(environment)
        exec(code, names)
        return dict(os.environ) if names["_mlstatus"] else None
    finally:
        _replace_environment(original)


def _replace_environment(environment: Mapping[str, str]) -> None:
    os.environ.clear()
    os.environ.update(environment)
