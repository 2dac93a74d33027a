"""Steps aside for a real Horovod that is later on the path, as under `pip install --user`."""

from __future__ import annotations

import importlib.util
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path


def yield_to_installed_horovod() -> bool:
    """Imports the real one in this package's place, and returns whether there is one."""
    spec = _installed_horovod()
    if spec is None or spec.loader is None:
        return False
    del sys.modules[__name__]
    sys.modules["horovod"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return True


def _installed_horovod() -> ModuleSpec | None:
    elsewhere = [entry for entry in sys.path if Path(entry).parts[-2:] != ("hpcdl", "compat")]
    for finder in sys.meta_path:  # An editable install has a finder of its own.
        spec = finder.find_spec("horovod", elsewhere if finder is PathFinder else None)
        # A mere folder with that name has no origin.
        if spec and spec.origin and Path(spec.origin).parent != Path(__file__).parent:
            return spec
    return None
