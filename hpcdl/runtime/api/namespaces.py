"""Sets a module's `__all__` and Horovod's submodules at run time, so that no name is listed twice.

Type checkers see no `__all__`. They take what a module defines, and what it imports with `*` or as
`name as name`.
"""

import sys
from types import ModuleType


def export_definitions(module: str) -> None:
    """The public functions and classes that it has defined so far."""
    names = vars(sys.modules[module])
    own = (name for name, value in names.items() if getattr(value, "__module__", "") == module)
    names["__all__"] = sorted(name for name in own if not name.startswith("_"))


def export_imports(module: str, *submodules: str) -> None:
    """All its public names so far. Of those that are modules, only `submodules`."""
    names = vars(sys.modules[module])
    others = (name for name, value in names.items() if not isinstance(value, ModuleType))
    names["__all__"] = sorted(name for name in (*others, *submodules) if not name.startswith("_"))


def add_submodules(package: str, originals: dict[str, str]) -> None:
    """Makes each loaded original an attribute of the package, and importable as `os.path` is."""
    for name, original in originals.items():
        parent, _, attribute = f"{package}.{name}".rpartition(".")
        sys.modules[f"{package}.{name}"] = sys.modules[original]
        setattr(sys.modules[parent], attribute, sys.modules[original])
