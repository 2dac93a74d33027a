"""Makes "hpcdl" a backend of `torch.distributed`.

torch calls `register` while it is being imported, in every program of the environment. So the
backend itself, in `hpcdl.torch.distributed`, is loaded only when a program asks for it.
"""

from __future__ import annotations

import functools
import sys
import traceback
import warnings
from typing import Any, Callable

NAME = "hpcdl"


class _Plugins(dict[str, Any]):
    """If torch lists any plugin, it gives a "cpu:gloo" group no default backend."""

    def keys(self) -> Any:
        return [name for name in self if name != NAME.upper()]


def register() -> None:
    """Lets `init_process_group("hpcdl")` work. Calling it again does nothing."""
    try:
        import torch.distributed as dist

        if not dist.is_available() or hasattr(dist.Backend, NAME.upper()):
            return
        # The package's attribute of this name is a function.
        handlers = sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers
        handlers["env"] = functools.partial(_rendezvous, handlers["env"])
        devices = ["cpu", "cuda"]
        dist.Backend.register_backend(NAME, _create_group, extended_api=True, devices=devices)
        dist.Backend._plugins = _Plugins(dist.Backend._plugins)
    except Exception as error:  # it would make `import torch` fail
        warnings.warn(f"hpcdl cannot be a backend of this torch: {error!r}", stacklevel=2)


def _create_group(options: Any, _backend_options: object) -> Any:
    from hpcdl.torch.distributed.creation import create_group

    return create_group(options)


def _rendezvous(torch_handler: Callable[..., Any], url: str, **options: Any) -> Any:
    """Stands in for torch's env://, which demands RANK and MASTER_ADDR whatever the backend."""
    if NAME not in _backend_being_initialized():
        return torch_handler(url, **options)
    from hpcdl.torch.distributed.rendezvous import from_environment

    return iter([from_environment(torch_handler, url, options)])


def _backend_being_initialized() -> str:
    # torch does not tell a handler. Wrapping init_process_group instead would miss the programs
    # that have already imported it by name.
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name == "init_process_group":
            return str(frame.f_locals.get("backend"))
    return ""
