"""What `horovodrun --check-build` prints."""

from __future__ import annotations

import importlib.util

from hpcdl import __version__
from hpcdl.horovodrun import HOROVOD_VERSION
from hpcdl.runtime.api import probes

_FRAMEWORKS = {"TensorFlow": "tensorflow", "PyTorch": "torch", "MXNet": "mxnet"}


def has_front_end(framework: str) -> bool:
    """Whether hpcdl supports this framework, named as it is imported, and it is installed."""
    return framework in _FRAMEWORKS.values() and all(
        importlib.util.find_spec(module) for module in (f"hpcdl.{framework}", framework)
    )


def build_report() -> str:
    controllers = {"MPI": probes.mpi_built(), "Gloo": probes.gloo_built()}
    libraries = {
        "NCCL": bool(probes.nccl_built()),
        "DDL": probes.ddl_built(),
        "CCL": probes.ccl_built(),
    }
    sections = {
        "Frameworks": {title: has_front_end(name) for title, name in _FRAMEWORKS.items()},
        "Controllers": controllers,
        "Tensor Operations": libraries | controllers,
    }
    lines = [f"Horovod v{HOROVOD_VERSION}:"]
    for heading, items in sections.items():
        lines += ["", f"Available {heading}:"]
        lines += [f"    [{'X' if present else ' '}] {name}" for name, present in items.items()]
    note = f"Provided by hpcdl {__version__}. Gloo is needed between hosts only, and is torch's."
    return "\n".join([*lines, "", note])
