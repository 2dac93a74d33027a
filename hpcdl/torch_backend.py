"""Makes "hpcdl" a backend of `torch.distributed`.

torch calls `register` while it is being imported, in every program of the environment. So the
backend itself, in `hpcdl.torch.distributed`, is loaded only when a program asks for it.
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
import traceback
import warnings
from typing import Any, Callable

from hpcdl.watch import FILE_VARIABLE, KEY_VARIABLE

NAME = "hpcdl"
_FOR_EVER_SECONDS = 1 << 30
# The seconds that they give as timeout= unasked. Hugging Face's Trainer goes through accelerate.
_DEFAULTS_OF_LIBRARIES = {
    "accelerate": [1800],
    "deepspeed": [600, 1800],
    "lightning": [1800],
    "lightning_fabric": [1800],
}


class _Plugins(dict[str, Any]):
    """If torch lists any plugin, it gives a "cpu:gloo" group no default backend."""

    def keys(self) -> Any:
        return [name for name in self if name != NAME.upper()]


def register() -> None:
    """Lets `init_process_group("hpcdl")` work. Calling it again does nothing."""
    try:
        if os.environ.get(FILE_VARIABLE) or os.environ.get(KEY_VARIABLE):
            importlib.import_module("hpcdl.watch.rank").start()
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

    call = _arguments_of("_new_process_group_helper")
    _refuse_mixture(str(call.get("backend")))
    return create_group(options, _given_timeout(call))


def _rendezvous(torch_handler: Callable[..., Any], url: str, **options: Any) -> Any:
    """Stands in for torch's env://, which demands RANK and MASTER_ADDR whatever the backend."""
    call = _arguments_of("init_process_group")
    if NAME not in str(call.get("backend")).lower():
        return torch_handler(url, **options)
    from hpcdl.torch.distributed.joining import starting_within
    from hpcdl.torch.distributed.rendezvous import from_environment

    _refuse_mixture(str(call["backend"]))
    with starting_within(_given_timeout(call)):
        return iter([from_environment(torch_handler, url, options)])


def _arguments_of(function: str) -> dict[str, Any]:
    # torch does not tell a backend. Wrapping its functions instead would miss the programs that
    # have already imported them by name.
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    return next((each.f_locals for each in frames if each.f_code.co_name == function), {})


def _given_timeout(call: dict[str, Any]) -> float:
    """In seconds, or 0 if the program gave none. An equal one of its own is another object."""
    timeout = call.get("timeout")
    if timeout is None or timeout is sys.modules["torch.distributed"].constants.default_pg_timeout:
        return 0
    seconds: float = timeout.total_seconds()
    modules = (each.f_globals.get("__name__") for each, _ in traceback.walk_stack(sys._getframe()))
    packages = (str(module).partition(".")[0] for module in modules)
    caller = next((each for each in packages if each not in (NAME, "torch")), "")
    if seconds in _DEFAULTS_OF_LIBRARIES.get(caller, ()):
        return 0
    return seconds if 0 < seconds < _FOR_EVER_SECONDS else _FOR_EVER_SECONDS


def _refuse_mixture(backend: str) -> None:
    """torch lets a group written in Python take all devices, and drops the other backends."""
    others = {pair.rpartition(":")[2] for pair in backend.lower().split(",")} - {NAME}
    if ":" in backend and others:
        raise ValueError(
            f"hpcdl cannot share a group with another backend, as {backend!r} asks. Give "
            f'"{NAME}", which takes CPU and GPU tensors, and make a second group with '
            f'new_group(backend="{min(others)}") if you need one'
        )
