"""Errors for the parts of Horovod that hpcdl does not have."""

from __future__ import annotations

from typing import Callable, NoReturn


def out_of_scope(module: str, product: str) -> ImportError:
    return ImportError(
        f"{module} does not exist: this `horovod` package is hpcdl's, and {product} integration "
        "is out of hpcdl's scope. Start ranks with horovodrun, horovod.run or `hpcdl submit`",
        name=module,
    )


def elastic_names(module: str, *names: str) -> Callable[[str], NoReturn]:
    """A module's `__getattr__`. Importing works, since `hvd.elastic` is always there."""

    def refuse(name: str) -> NoReturn:
        if name not in names:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        raise NotImplementedError(
            f"{module}.{name}: hpcdl does not support elastic training yet. "
            "Use a fixed number of ranks, and resume from checkpoints"
        )

    return refuse
