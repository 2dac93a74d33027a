"""env:// without RANK or MASTER_ADDR: the launcher gives the ranks, and hpcdl finds a store.

hpcdl's groups need no store. It is there for `new_group(backend="gloo")` and the like.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
from typing import Any, Callable, NoReturn
from urllib.parse import parse_qsl, urlencode, urlparse

from torch._C._distributed_c10d import FileStore, Store

from hpcdl.common.errors import InitError
from hpcdl.runtime import session
from hpcdl.runtime.api import lifecycle
from hpcdl.runtime.ops.objects import allgather_object, broadcast_object
from hpcdl.torch.distributed import joining


class _NoStore(Store):
    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError(
            "this needs a store that all nodes share: set MASTER_ADDR and MASTER_PORT, or give "
            "init_process_group an init_method"
        )

    add = check = compare_set = delete_key = get = num_keys = set = wait = _refuse


_NO_STORE = _NoStore()  # torch keeps only the C++ half alive


def from_environment(
    torch_handler: Callable[..., Any], url: str, options: dict[str, Any]
) -> tuple[Any, int, int]:
    """Returns the store, the rank and the size."""
    query = dict(parse_qsl(urlparse(url).query))
    rank, size = (int(query[key]) if key in query else None for key in ("rank", "world_size"))
    has_master = bool(os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT"))

    def ask_torch(**place: int) -> Any:
        return next(torch_handler(f"env://?{urlencode({**query, **place})}", **options))

    joining.leave_spawned_job()
    if joining.join_launched_job(size):
        _export_place()
    elif has_master:
        return ask_torch()  # type: ignore[no-any-return]
    elif rank is None or size is None:
        raise InitError(f"no launcher started {size} ranks, so init_process_group needs rank=")
    else:
        joining.join_by_name(rank, size, f"children of {os.getppid()}")

    rank, size = lifecycle.rank() if rank is None else rank, lifecycle.size()
    store = _store_on_one_node()
    if store is None:
        store = ask_torch(rank=rank, world_size=size)[0] if has_master else _NO_STORE
    session.state[joining.Origin].is_for_next_world = True
    return store, rank, size


def _export_place() -> None:
    """For scripts written for torchrun."""
    place = session.current_place()
    if place.size > 1:
        values = {"RANK": place.rank, "WORLD_SIZE": place.size, "LOCAL_RANK": place.local_rank}
        for name, value in values.items():
            os.environ.setdefault(name, str(value))


def _store_on_one_node() -> Store | None:
    """A private file that loses its name at once, so that no port opens and nothing is left."""
    if lifecycle.local_size() < lifecycle.size():
        return None
    descriptor = None
    with contextlib.ExitStack() as stack:
        path = None
        if lifecycle.rank() == 0:
            path = stack.enter_context(tempfile.NamedTemporaryFile(prefix="hpcdl-store-")).name
        path = broadcast_object(path, name="torch.store")
        with contextlib.suppress(OSError):  # each rank may be in a container of its own
            descriptor = os.open(path, os.O_RDWR)
        if not all(allgather_object(descriptor is not None, name="torch.store")):
            return None
    return FileStore(f"/proc/self/fd/{descriptor}", -1)
